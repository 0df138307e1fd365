"""A model's Jinja chat template, run in a sandbox."""

import copy
import hashlib
import json
import secrets
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from functools import cache, cached_property
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2 import TemplateSyntaxError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment

from kvfs.chat.escaping import Escaper
from kvfs.chat.format import Format
from kvfs.chat.learning import learn_format
from kvfs.chat.mending import Mender
from kvfs.chat.mends import with_tools_told
from kvfs.chat.messages import Conversation, Message
from kvfs.chat.samples import Fields, Messages
from kvfs.errors import BadInput


class _GenerationTag(Extension):
    """`{% generation %}` marks text for training. Here it only passes its body through."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


def _tojson(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Unlike Jinja's own filter, this keeps the order of keys and escapes no HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, default=list, **layout)


# Some templates append to lists, so each rendering gets values of its own.
_JINJA = SandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
)
_JINJA.filters["tojson"] = _tojson
_JINJA.globals["raise_exception"] = _raise_exception
_PROMPTING = "add_generation_prompt"
_compiled = cache(_JINJA.from_string)


def compiled(source: str) -> jinja2.Template:
    try:
        return _compiled(source)
    except TemplateSyntaxError as error:
        raise BadInput(
            f"the chat template is not valid Jinja (line {error.lineno}: {error.message})"
        ) from None


def template_digest(source: str, defaults: Mapping[str, Any]) -> str:
    text = source + json.dumps(defaults) if defaults else source
    return hashlib.sha256(text.encode()).hexdigest()[:16]


class Specials(NamedTuple):
    """The spellings of a vocabulary's special tokens."""

    controls: Collection[str] = ()
    user_defined: Collection[str] = ()
    turn_ends: Collection[str] = ()


class Template:
    """It is compiled when it is needed: a model with a broken one still serves plain prompts."""

    def __init__(self, source: str, specials: Specials, defaults: Mapping[str, Any]) -> None:
        """`defaults` are variables, with `bos_token` and `eos_token` among them."""
        self._source, self._specials, self._defaults = source, specials, defaults
        self.reads_clock = "strftime_now" in source

    @property
    def format(self) -> Format:
        return self._learnt[1]

    @cached_property
    def takes_tools(self) -> bool:
        compiled(self._source)
        return any(name.name == "tools" for name in _JINJA.parse(self._source).find_all(nodes.Name))

    def new_call_id(self) -> str:
        short = self._learnt[0].wants_short_ids
        return secrets.token_hex(5)[:9] if short else f"call_{secrets.token_hex(12)}"

    def may_reason(self, conversation: Conversation) -> bool:
        variables = {**self._defaults, **(conversation.chat_template_kwargs or {})}
        return variables.get("enable_thinking") is not False

    def render(
        self, conversation: Conversation, clock: float, endings: Sequence[Sequence[Message]] = ((),)
    ) -> list[str]:
        """The prompt for a reply, once for each way of going on from the conversation.

        Users' text in the result is escaped. `clock` is the time that the template sees.
        """
        return [
            self._rendered(conversation, [*conversation.messages, *ending], clock, prompting=True)
            for ending in endings
        ]

    def render_unfinished(self, conversation: Conversation, clock: float) -> str:
        """The prompt that ends with the text of the last message, which is the assistant's."""
        *earlier, last = conversation.messages
        end = f"zq{secrets.token_hex(8)}"
        marked = last.model_copy(update={"content": last.content + end})
        text = self._rendered(conversation, [*earlier, marked], clock, prompting=False)
        if end not in text:
            raise BadInput("this model's chat template cannot go on from the assistant's message")
        return text.partition(end)[0]

    def _rendered(
        self, conversation: Conversation, turns: list[Message], clock: float, *, prompting: bool
    ) -> str:
        mender, escape = self._learnt[0], self._escapers[0]
        messages = [*map(self._escaped, turns)]
        tools = escape(mender.tools(conversation.listed_tools))
        variables = escape(conversation.chat_template_kwargs or {}) | {_PROMPTING: prompting}
        if tools and not self.takes_tools:
            messages = with_tools_told(messages, tools, self.format.calls)
        try:
            return self._run(mender(messages), tools, clock, variables)
        except BadInput:
            if (plainer := mender.plainer_tools(tools)) == tools:
                raise
            return self._run(mender(messages), plainer, clock, variables)

    def _escaped(self, message: Message) -> Fields:
        """A reply that begins with its reasoning is left for the template to split."""
        (plain, split), frame = self._escapers, self.format.frame
        splits = message.role == "assistant" and message.content.lstrip().startswith(frame.thinks)
        fields: Fields = (split if splits else plain)(message.for_template())
        return fields

    @cached_property
    def _learnt(self) -> tuple[Mender, Format]:
        def attempt(messages: Messages, tools: list[Fields] | None, **variables: Any) -> str | None:
            try:
                return self._run(
                    *copy.deepcopy((messages, tools)), 0, {_PROMPTING: True} | variables
                )
            except BadInput:
                return None

        (mender := Mender(attempt)).learn()
        return mender, learn_format(mender, self._source, self._specials.turn_ends)

    @cached_property
    def _escapers(self) -> tuple[Escaper, Escaper]:
        """For any text, and for a reply, in which templates look for reasoning."""
        controls, frame = self._specials.controls, self.format.frame
        own = {t for t in self._specials.user_defined if t[:1] in "<[" and t in self._source}
        in_replies = own if frame.says else own - {frame.thinks, frame.thought}
        anywhere = Escaper([*controls, *[frame.thought] * frame.reasons], own)
        return anywhere, Escaper(controls, in_replies)

    def _run(
        self, messages: Messages, tools: list[Fields] | None, clock: float, given: Fields
    ) -> str:
        template = compiled(self._source)
        variables = copy.deepcopy({**self._defaults}) | {
            "strftime_now": datetime.fromtimestamp(clock).strftime
        }
        variables |= given | {"messages": messages} | ({"tools": tools} if tools else {})
        try:
            return template.render(variables)
        except Exception as error:  # a template is a program, and fails in any way it likes
            raise BadInput(f"the model's chat template refuses these messages: {error}") from None
