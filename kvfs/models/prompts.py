"""Turns sources, asks and requests into the runner's requests. Slow, so call it from a thread."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from kvfs.chat.escaping import restore
from kvfs.chat.format import Format
from kvfs.chat.messages import Conversation, Message
from kvfs.chat.reply import Reply
from kvfs.chat.schemas import part
from kvfs.chat.template import Template
from kvfs.engine.profile import Profile
from kvfs.errors import BadInput, TooLong
from kvfs.files.database import digest
from kvfs.inputs import read_text
from kvfs.models.clocks import Clock, Clocks
from kvfs.models.replying import Offer, ToolUse, Wish, guide_for, reply_for
from kvfs.models.sources import Files, asked, conversation_in
from kvfs.names import PROMPT
from kvfs.options import Options
from kvfs.runner.checkpoints import MARGIN, WIDEST_GAP
from kvfs.runner.generation import Generation
from kvfs.runner.job import Request
from kvfs.store.keys import Chain
from kvfs.tokens import Tokens, shared_length

# Raise it when the same chat may give other tokens than before, so that stored ones are read again.
CHAT_EDITION = 1
# Next turns that differ from the first character on, and in how they join what precedes them.
_NEXT_TEXTS = ("a", "\n\n.")


class Reading(NamedTuple):
    """A source as the model reads it."""

    chain: Chain
    margin: int = MARGIN
    marks: Sequence[int] = ()
    opening: int = 0
    clock: Clock | None = None


class Prompts:
    def __init__(self, profile: Profile, templates: Sequence[Template], clocks: Clocks) -> None:
        """Of the templates, the first is for plain chat and the last for tools."""
        self.templates = templates
        self._profile, self._clocks = profile, clocks
        self._vocabulary, self._context_size = profile.vocabulary, profile.context_size

    def source(self, files: Files) -> Reading:
        if PROMPT in files:
            return self.exactly(self._tokenize(read_text(files[PROMPT], PROMPT)))
        conversation = conversation_in(files)
        clock = self._clock(conversation)
        tokens, settled = self._stem(conversation, clock)
        marks, opening = self._landmarks(conversation, clock, tokens)
        return Reading(self.exactly(tokens).chain, 0 if settled else MARGIN, marks, opening, clock)

    def exactly(self, tokens: Tokens) -> Reading:
        self._check_length(tokens)
        return Reading(Chain(self._profile.fingerprint, tokens))

    def ask(self, files: Files, ask: bytes, options: Options, *, kept: bool) -> Request:
        """`kept` says that the turn will join its source."""
        question = read_text(ask, "the say" if kept else "the ask")
        wish = Wish(ToolUse.chosen(options.tool_choice))
        if PROMPT in files:
            if wish.use.required:
                raise BadInput("tool_choice asks for a call, but there are no tools")
            # Tokenized whole, since the ask can change the prompt's last tokens.
            text = read_text(files[PROMPT], PROMPT) + question
            form = self.templates[0].format if self.templates else Format()
            return self._answering(form, text, options, wish, chat=False)
        conversation = conversation_in(files)
        conversation.messages += asked(conversation, question, kept=kept)
        kwargs = (conversation.chat_template_kwargs or {}) | options.chat_template_kwargs
        conversation.chat_template_kwargs = kwargs
        # Where calls have no other place, they stay in the text.
        template, parses = self._template(conversation), kept or options.format == "json"
        offer = _offer(template, conversation, wish.use) if parses or options.tool_choice else None
        prompt, wish = self._prompt(conversation, self._clock(conversation), wish)
        return self._answering(template.format, prompt, options, wish, offer, parses=parses)

    def chat(self, conversation: Conversation, options: Options, wish: Wish) -> Request:
        clock, template = self._clock(conversation), self._template(conversation)
        offer = _offer(template, conversation, wish.use)
        prompt, wish = self._prompt(conversation, clock, wish)
        request = self._answering(template.format, prompt, options, wish, offer)
        marks, opening = self._landmarks(conversation, clock, request.chain.tokens)
        return replace(request, marks=marks, opening=opening)

    def count(self, conversation: Conversation, wish: Wish) -> int:
        """A chat's tokens, whether or not they fit."""
        _offer(self._template(conversation), conversation, wish.use)
        prompt, _ = self._prompt(conversation, self._clock(conversation), wish)
        return len(self._vocabulary.tokenize(prompt, restore))

    def completion(self, prompt: str | Tokens, options: Options) -> Request:
        if isinstance(prompt, str):
            prompt = self._tokenize(prompt)
        elif len(prompt) and prompt.max() >= self._vocabulary.size:
            raise BadInput(f"prompt: the model has no token {prompt.max()}")
        reply, limit = (
            Reply(stops=() if options.choices else options.stop),
            self._limit(prompt, options),
        )
        generation = Generation(self._vocabulary, options, reply, limit)
        if (
            needed := len(prompt) + max(map(len, generation.sampling.choices), default=0)
        ) > self._context_size:
            raise TooLong(needed, self._context_size)
        return self._request(prompt, generation)

    def _prompt(
        self, conversation: Conversation, clock: Clock | None, wish: Wish
    ) -> tuple[str, Wish]:
        template = self._template(conversation)
        if wish.goes_on:
            return template.render_unfinished(conversation, clock.time if clock else 0), wish
        (prompt,) = self._render(conversation, clock)
        if template.may_reason(conversation):
            return prompt, wish
        # Not every template has that switch.
        return template.format.frame.closed(prompt), wish._replace(most_reasoning=1)

    def _answering(
        self,
        form: Format,
        prompt: str,
        options: Options,
        wish: Wish,
        offer: Offer | None = None,
        *,
        chat: bool = True,
        parses: bool = True,
    ) -> Request:
        if options.grammar is not None or options.choices:
            prompt = form.frame.closed(prompt)  # they leave no room for reasoning
        if options.choices:
            if wish.use.required:
                raise BadInput("give choices or a tool_choice that asks for a call, not both")
            header = "".join(form.frame.says[:1]) if chat and not wish.goes_on else ""
            return self.completion(self._tokenize(prompt + header, escaped=chat), options)
        tokens = self._tokenize(prompt, escaped=chat)
        limit, guide = self._limit(tokens, options), None
        if chat or form.frame.is_open(prompt):  # or else a plain prompt may be at any point
            guide = guide_for(form, prompt, options, offer, wish, limit, self._vocabulary)
        reply = reply_for(form, prompt, options, offer if parses else None)
        return self._request(tokens, Generation(self._vocabulary, options, reply, limit, guide))

    def _request(self, tokens: Tokens, generation: Generation) -> Request:
        return Request(Chain(self._profile.fingerprint, tokens), generation=generation)

    def _limit(self, tokens: Tokens, options: Options) -> int:
        """How many tokens an answer to these may have."""
        if not len(tokens):
            raise BadInput("the prompt is empty")
        self._check_length(tokens, answer=True)
        return min(options.max_tokens, self._context_size - len(tokens))

    def _check_length(self, tokens: Tokens, *, answer: bool = False) -> None:
        if len(tokens) > (most := self._context_size - answer):
            raise TooLong(len(tokens), most)

    def _tokenize(self, text: str, *, escaped: bool = False) -> Tokens:
        size, longest = self._context_size, self._vocabulary.longest_piece
        if len(text) > max(16, longest) * size:
            raise TooLong(len(text) // longest + 1, size)  # at the least, and not worth counting
        return self._vocabulary.tokenize(text, restore if escaped else None)

    def _render(
        self,
        conversation: Conversation,
        clock: Clock | None,
        endings: Sequence[Sequence[Message]] = ((),),
    ) -> list[str]:
        return self._template(conversation).render(
            conversation, clock.time if clock else 0, endings
        )

    def _template(self, conversation: Conversation) -> Template:
        if not self.templates:
            raise BadInput(
                "the model has no chat template: use a plain prompt, or --chat-template-file"
            )
        has_tools = conversation.tools or any(m.tool_calls for m in conversation.messages)
        return self.templates[-1 if has_tools else 0]

    def _stem(self, conversation: Conversation, clock: Clock | None) -> tuple[Tokens, bool]:
        """The tokens that stay whatever the next turn is, and whether that could be compared."""
        try:
            texts = self._render(conversation, clock, _next_turns(conversation))
        except BadInput:
            if conversation.messages and conversation.messages[-1].role != "user":
                raise
            texts = self._render(conversation, clock)  # it allows no two user turns in a row
        forms = [self._tokenize(text, escaped=True) for text in texts]
        return reduce(lambda a, b: a[: shared_length(a, b)], forms), len(forms) > 1

    def _landmarks(
        self, conversation: Conversation, clock: Clock | None, tokens: Tokens
    ) -> tuple[list[int], int]:
        """Where the first and the last user turn start, and where the opening ends."""

        def end(messages: list[Message]) -> int:
            if len(messages) == len(conversation.messages):
                return len(tokens)
            with suppress(BadInput):
                if messages or conversation.tools:
                    stem = self._stem(conversation.with_messages(messages), clock)[0]
                    return shared_length(stem, tokens)
            return 0

        if not self._profile.layout.checkpointed:
            return [], 0
        turns = [i for i, message in enumerate(conversation.messages) if message.role == "user"]
        marks = (end(conversation.messages[:turn]) for turn in sorted({*turns[:1], *turns[-1:]}))
        return [*filter(None, marks)], end(conversation.opening) if len(tokens) > WIDEST_GAP else 0

    def _clock(self, conversation: Conversation) -> Clock | None:
        if not any(template.reads_clock for template in self.templates):
            return None
        opening = digest(conversation.messages[0].content.strip().encode())
        return self._clocks.get(self._profile.fingerprint.key.hex(), opening, time.time())


def _offer(template: Template, conversation: Conversation, use: ToolUse) -> Offer | None:
    if not conversation.tools:
        if use.required:
            raise BadInput("tool_choice asks for a call, but there are no tools", "tool_choice")
        return None
    if template.format.calls is None:
        if use.allowed:
            raise BadInput(
                "tools: this model's chat template does not show how a call is written: "
                "give --chat-template-file one that does"
            )
        if not template.takes_tools:
            conversation.tools = None  # it could neither read them nor call them
        return None
    functions = [tool["function"] for tool in conversation.tools]
    schemas = {one["name"]: part(one, "parameters") or {"properties": {}} for one in functions}
    if unknown := [name for name in use.names or () if name not in schemas]:
        raise BadInput(f"tool_choice: there is no tool named {unknown[0]}", "tool_choice")
    return Offer(schemas, use, template.new_call_id)


def _next_turns(conversation: Conversation) -> list[list[Message]]:
    last = conversation.messages[-1] if conversation.messages else None
    users = [[Message(role="user", content=text)] for text in _NEXT_TEXTS]
    if last is None:
        return users
    if last.role == "tool":
        return [[]]
    if last.role == "user":
        return [[], users[0]]
    if last.tool_calls:
        call = last.tool_calls[0]
        result = Message(role="tool", tool_call_id=call.id, name=call.function.name)
        return [[result.model_copy(update={"content": text})] for text in _NEXT_TEXTS]
    return users
