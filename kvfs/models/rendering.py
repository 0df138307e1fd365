"""A conversation as one model's text and tokens, and the places in them that others will share."""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import reduce

from cachetools import LRUCache, cached
from pydantic_core import to_json

from kvfs.chat.escaping import restore
from kvfs.chat.messages import Conversation, Message
from kvfs.chat.template import Template
from kvfs.engine.profile import Profile
from kvfs.errors import BadInput, TooLong
from kvfs.files.database import digest
from kvfs.models.clocks import Clock, Clocks
from kvfs.models.replying import Wish
from kvfs.runner.checkpoints import WIDEST_GAP
from kvfs.tokens import Tokens, shared_length

# Raise it when the same chat may give other tokens than before, so that stored ones are read again.
CHAT_EDITION = 1
# Next turns that differ from the first character on, and in how they join what precedes them.
_NEXT_TEXTS = ("a", "\n\n.")
_KNOWN_STEMS = 16


class Renderer:
    def __init__(self, profile: Profile, templates: Sequence[Template], clocks: Clocks) -> None:
        """Of the templates, the first is for plain chat and the last for tools."""
        self.templates = templates
        self._profile, self._clocks = profile, clocks
        # An agent's opening is the same at every turn, and with its tools slow to render.
        self._known_stem = cached(LRUCache(_KNOWN_STEMS), _key, threading.Lock())(self.stem)

    def template(self, conversation: Conversation) -> Template:
        if not self.templates:
            raise BadInput(
                "the model has no chat template: use a plain prompt, or --chat-template-file"
            )
        has_tools = conversation.tools or any(m.tool_calls for m in conversation.messages)
        return self.templates[-1 if has_tools else 0]

    def clock(self, conversation: Conversation) -> Clock | None:
        if not any(template.reads_clock for template in self.templates):
            return None
        opening = digest(conversation.messages[0].content.strip().encode())
        return self._clocks.get(self._profile.fingerprint.key.hex(), opening, time.time())

    def prompt(
        self, conversation: Conversation, clock: Clock | None, wish: Wish
    ) -> tuple[str, Wish]:
        """With users' text escaped, and with what is left for the sampler to see to."""
        template = self.template(conversation)
        if wish.goes_on:
            return template.render_unfinished(conversation, clock.time if clock else 0), wish
        (prompt,) = self._render(conversation, clock)
        if template.may_reason(conversation):
            return prompt, wish
        # Not every template has that switch.
        return template.format.frame.closed(prompt), wish._replace(most_reasoning=1)

    def tokenize(self, text: str, *, escaped: bool = False) -> Tokens:
        vocabulary, size = self._profile.vocabulary, self._profile.context_size
        if len(text) > max(16, longest := vocabulary.longest_piece) * size:
            raise TooLong(len(text) // longest + 1, size)  # at the least, and not worth counting
        return vocabulary.tokenize(text, restore if escaped else None)

    def stem(self, conversation: Conversation, clock: Clock | None) -> tuple[Tokens, bool]:
        """The tokens that stay whatever the next turn is, and whether that could be compared."""
        try:
            texts = self._render(conversation, clock, next_turns(conversation))
        except BadInput:
            if conversation.messages and conversation.messages[-1].role != "user":
                raise
            texts = self._render(conversation, clock)  # it allows no two user turns in a row
        forms = [self.tokenize(text, escaped=True) for text in texts]
        return reduce(lambda a, b: a[: shared_length(a, b)], forms), len(forms) > 1

    def landmarks(
        self, conversation: Conversation, clock: Clock | None, tokens: Tokens
    ) -> tuple[list[int], int]:
        """Where the first and the last user turn start, and where the opening ends."""

        def end(messages: list[Message]) -> int:
            if len(messages) == len(conversation.messages):
                return len(tokens)
            with suppress(BadInput):
                if messages or conversation.tools:
                    stem = self._known_stem(conversation.with_messages(messages), clock)[0]
                    return shared_length(stem, tokens)
            return 0

        if not self._profile.layout.checkpointed:
            return [], 0
        turns = [i for i, message in enumerate(conversation.messages) if message.role == "user"]
        marks = (end(conversation.messages[:turn]) for turn in sorted({*turns[:1], *turns[-1:]}))
        return [*filter(None, marks)], end(conversation.opening) if len(tokens) > WIDEST_GAP else 0

    def _render(
        self,
        conversation: Conversation,
        clock: Clock | None,
        endings: Sequence[Sequence[Message]] = ((),),
    ) -> list[str]:
        return self.template(conversation).render(conversation, clock.time if clock else 0, endings)


def _key(conversation: Conversation, clock: Clock | None) -> tuple[bytes, float]:
    return digest(to_json(conversation)), clock.time if clock else 0


def next_turns(conversation: Conversation) -> list[list[Message]]:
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
