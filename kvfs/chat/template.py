"""A model's Jinja chat template, run in a sandbox."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cache, cached_property
from typing import Any, NoReturn

import jinja2
from jinja2 import TemplateSyntaxError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kvfs.chat.escaping import escape
from kvfs.chat.families import FAMILIES, Family
from kvfs.chat.messages import Conversation, Function, Message, ToolCall
from kvfs.chat.reasoning import style_of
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
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


_JINJA = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
)
_JINJA.filters["tojson"] = _tojson
_JINJA.globals["raise_exception"] = _raise_exception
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


class Template:
    """It is compiled when it is needed: a model with a broken one still serves plain prompts."""

    def __init__(self, source: str, controls: re.Pattern[str], defaults: Mapping[str, Any]) -> None:
        """`defaults` are variables, with `bos_token` and `eos_token` among them."""
        self._source = source
        self._defaults = defaults
        self._controls = controls
        self.reads_clock = "strftime_now" in source
        self.reasoning = style_of(source)

    def render(
        self, conversation: Conversation, clock: float, endings: Sequence[Sequence[Message]] = ((),)
    ) -> list[str]:
        """The prompt for a reply, once for each way of going on from the conversation.

        Users' text in the result is escaped. `clock` is the time that the template sees.
        """
        template, messages = compiled(self._source), self._escaped(conversation.messages)
        variables = {**self._defaults, "strftime_now": datetime.fromtimestamp(clock).strftime}
        variables |= escape(conversation.chat_template_kwargs or {}, self._controls)
        if conversation.tools:
            if not self._takes_tools:
                raise BadInput("tools: this model's chat template has no place for them")
            variables["tools"] = escape(conversation.tools, self._controls)
        try:
            return [
                template.render(
                    variables, messages=messages + self._escaped(ending), add_generation_prompt=True
                )
                for ending in endings
            ]
        except Exception as error:  # a template is a program, and fails in any way it likes
            raise BadInput(f"the model's chat template refuses these messages: {error}") from None

    @cached_property
    def family(self) -> Family | None:
        """The family that reads back a tool call as this template writes it, if any does."""
        function = Function(name="find_city", arguments={"query": "Oslo", "limit": 3})
        call = ToolCall(id="call00001", function=function)
        kinds = {"query": "string", "limit": "integer"}
        properties = {name: {"type": kind, "description": name} for name, kind in kinds.items()}
        schema = {"type": "object", "properties": properties, "required": ["query"]}
        tool = {"name": function.name, "description": "Finds a city.", "parameters": schema}
        sample = Conversation(
            messages=[
                Message(role="user", content="Where?"),
                Message(role="assistant", tool_calls=[call]),
                Message(role="tool", content="Here.", tool_call_id=call.id, name=function.name),
            ],
            tools=[{"type": "function", "function": tool}],
        )
        try:
            (text,) = self.render(sample, 0)
        except BadInput:
            return None
        for family in FAMILIES:
            _, opened, rest = text.rpartition(family.opens)
            body, closed, _ = rest.partition(family.closes)
            if opened and closed and family.parse(body, {function.name: schema}) == function:
                return family
        return None

    @cached_property
    def _takes_tools(self) -> bool:
        return any(name.name == "tools" for name in _JINJA.parse(self._source).find_all(nodes.Name))

    def _escaped(self, messages: Sequence[Message]) -> list[dict[str, Any]]:
        return [escape(message.for_template(), self._controls) for message in messages]
