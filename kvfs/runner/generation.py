"""One answer being generated: tokens in, text out. It advances on the engine's thread."""

import codecs
from dataclasses import fields, replace

from kvfs.chat.reply import Reply
from kvfs.engine.messages import Drawn, Resumption, Sampling
from kvfs.engine.vocabulary import Vocabulary
from kvfs.errors import KvfsError
from kvfs.guide import Guide
from kvfs.options import Options
from kvfs.tokens import Tokens


class Generation:
    def __init__(
        self,
        vocabulary: Vocabulary,
        options: Options,
        reply: Reply,
        limit: int,
        guide: Guide | None = None,
    ) -> None:
        """Checks the options. `limit` is how many tokens it may have."""
        self.reply = reply
        self.tokens: list[int] = []
        self.reasoning_tokens = 0
        self.finish_reason: str | None = None
        self.error: Exception | None = None
        self.is_malformed = False  # it ended before its grammar or schema allowed
        names = (field.name for field in fields(Sampling) if field.name != "guide")
        vocabulary.check(sampling := Sampling(*(getattr(options, name) for name in names)))
        self.sampling = replace(sampling, guide=guide)
        self._has_schema = options.json_schema is not None
        self._vocabulary = vocabulary
        self._limit = limit
        self._stops = options.stop
        self._markers = reply.markers.encode()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    @property
    def is_watched(self) -> bool:
        """Whether any step might end it in a way that the engine cannot see."""
        return bool(self._stops)

    def resumption(self, history: Tokens) -> Resumption:
        return Resumption(self.sampling, self._limit, self.tokens, history)

    def advance(self, drawn: Drawn | KvfsError) -> None:
        """A failure here ends this answer alone, since the context is none the worse for it."""
        try:
            if isinstance(drawn, KvfsError):
                raise drawn
            self._take(*drawn)
        except Exception as error:
            self.error, self.finish_reason = error, "error"

    def _take(self, token: int, may_end: bool) -> None:
        reason, piece = None, b""
        self.tokens.append(token)
        self.reasoning_tokens += self.reply.is_reasoning
        if self._vocabulary.ends_turn(token):
            reason = "stop"
        else:
            piece = self._vocabulary.piece(token)
            if self._vocabulary.is_control(token) and piece not in self._markers:
                piece = b""
            if len(self.tokens) >= self._limit:
                reason = "length"
        text = self._decoder.decode(piece, final=reason is not None)
        self.reply.feed(text, last=reason is not None, cut=reason == "length")
        reason = "stop" if (stop := self.reply.stopped_at) else reason
        # A stop string may be how a grammar is meant to end.
        if reason == "length" or (stop and self._has_schema):
            self.is_malformed = not may_end
        self.finish_reason = reason  # last, since the event loop may be looking
