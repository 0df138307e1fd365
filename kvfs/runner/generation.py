"""One answer being generated: logits in, text out. It advances on the engine's thread."""

import codecs

from kvfs.chat.reply import Reply
from kvfs.chat.scanner import Scanner
from kvfs.engine.context import Logits
from kvfs.engine.sampler import Sampler
from kvfs.engine.vocabulary import Vocabulary
from kvfs.options import Options


class Generation:
    def __init__(self, vocabulary: Vocabulary, options: Options, reply: Reply, room: int) -> None:
        """`room` is how many tokens the context has left after the prompt."""
        self.reply = reply
        self.tokens: list[int] = []
        self.finish_reason: str | None = None
        self.error: Exception | None = None
        self.is_malformed = False  # it ended before its grammar or schema allowed
        self._has_schema = options.json_schema is not None
        self._vocabulary = vocabulary
        self._sampler = Sampler(vocabulary, options)
        self._limit = min(options.max_tokens, room)
        self._stops = options.stop
        self._markers = reply.markers.encode()
        self._scanner = Scanner()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def advance(self, logits: Logits) -> None:
        """A failure here ends this answer alone, since the context is none the worse for it."""
        try:
            self._take(self._sampler.sample(logits))
        except Exception as error:
            self.error, self.finish_reason = error, "error"

    def _take(self, token: int) -> None:
        reason, piece = None, b""
        self.tokens.append(token)
        if self._vocabulary.ends_turn(token):
            reason = "stop"
        else:
            piece = self._vocabulary.piece(token)
            if self._vocabulary.is_control(token) and piece not in self._markers:
                piece = b""
            if len(self.tokens) >= self._limit:
                reason = "length"
        self._scanner.pending += self._decoder.decode(piece, final=reason is not None)
        text, stop = self._scanner.take(self._stops, last=reason is not None)
        reason = "stop" if stop else reason
        # A stop string may be how a grammar is meant to end.
        if reason == "length" or (stop and self._has_schema):
            self.is_malformed = not self._sampler.may_end()
        self.reply.feed(text, last=reason is not None)
        self.finish_reason = reason  # last, since the event loop may be looking
