"""One answer being generated: tokens in, text out. It advances on the engine's thread."""

import codecs
from collections.abc import Sequence
from dataclasses import MISSING, fields, replace
from typing import Any

import numpy as np

from kvfs.chat.reply import Reply
from kvfs.engine.messages import TILE, Drawn, Resumption, Sampling
from kvfs.engine.vocabulary import Vocabulary
from kvfs.errors import BadInput, KvfsError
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
        names = (field.name for field in fields(Sampling) if field.default is MISSING)
        vocabulary.check(sampling := Sampling(*(getattr(options, name) for name in names)))
        self._labels = options.choices or []
        self.sampling = replace(sampling, guide=guide, choices=_tokenized(vocabulary, self._labels))
        self.probabilities: dict[str, float] | None = None  # of the choices
        self.odds: list[dict[str, Any]] | None = [] if options.wants_odds else None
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

    def choose(self, scores: list[float]) -> None:
        """By the logprob of each choice."""
        shares = np.exp(np.array(scores) - np.logaddexp.reduce(scores)).tolist()
        self.probabilities = dict(zip(self._labels, shares, strict=True))
        self.reply.feed(self._labels[int(np.argmax(scores))], last=True)
        self.finish_reason = "stop"

    def _described(self, token: int, logprob: float) -> dict[str, Any]:
        piece = self._vocabulary.piece(token)
        return {"token": piece.decode(errors="replace"), "logprob": logprob, "bytes": [*piece]}

    def _take(self, token: int, may_end: bool, odds: Sequence[tuple[int, float]]) -> None:
        reason, piece = None, b""
        self.tokens.append(token)
        self.reasoning_tokens += self.reply.is_reasoning
        if self._vocabulary.ends_turn(token):
            reason = "stop"
        else:
            if self.odds is not None:
                own, *likeliest = (self._described(*one) for one in odds)
                self.odds.append(own | {"top_logprobs": likeliest})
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


def _tokenized(vocabulary: Vocabulary, labels: list[str]) -> list[list[int]]:
    found = [tokens.tolist() for tokens in vocabulary.plain(labels)]
    if not all(0 < len(tokens) < TILE for tokens in found):
        raise BadInput(f"choices: each must have from 1 to {TILE - 1} tokens")
    return found
