"""Guessing how an answer goes on, from where its last tokens stood before. It needs no model."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvfs.tokens import Tokens

LONGEST_MATCH = 64
_SHORTEST_MATCH = 2
_MOST_PLACES = 128  # that are compared in full, the latest ones
_NARROWING_TOKENS = 8
# Matches of about the same length are one class. A token after one was right about this often on
# replayed edits, and that counts as much as so many of the answer's own tokens.
_CLASSES = np.searchsorted([3, 4, 6, 9, 14, 24, 40, 64], np.arange(2 * LONGEST_MATCH), "right")
_PRIOR = np.array([0.34, 0.58, 0.76, 0.86, 0.9, 0.95, 0.96, 0.97, 0.985])
_PRIOR_WEIGHT = 8 / (1 - _PRIOR)


class Match(NamedTuple):
    end: int
    length: int


class Drafter:
    """It learns from each token whether a guess would have been right, drafted or not."""

    def __init__(self, tokens: Tokens) -> None:
        self._tokens, self._count = tokens.copy(), len(tokens)
        self._right, self._tried = _PRIOR * _PRIOR_WEIGHT, _PRIOR_WEIGHT.copy()
        self._match = longest_match(tokens)

    def add(self, token: int) -> None:
        if self._count == len(self._tokens):
            self._tokens = np.pad(self._tokens, (0, 1024))
        self._tokens[self._count] = token
        self._count += 1
        if match := self._match:
            right = bool(self._tokens[match.end] == token)
            self._right[_CLASSES[match.length]] += right
            self._tried[_CLASSES[match.length]] += 1
            if right:  # no other match can have overtaken it
                self._match = Match(match.end + 1, min(match.length + 1, LONGEST_MATCH))
                return
        self._match = longest_match(self._tokens[: self._count])

    def guess(self, most: int) -> tuple[Tokens, NDArray[np.float64]] | None:
        """The next tokens, each with its chance if all before it are right."""
        if (match := self._match) is None or most < 1:
            return None
        # A copy that reaches its own beginning goes round again.
        tokens = np.resize(self._tokens[match.end : min(match.end + most, self._count)], most)
        classes = _CLASSES[match.length : match.length + most]
        return tokens, (self._right / self._tried)[classes]


def longest_match(tokens: Tokens) -> Match | None:
    """The latest of the longest earlier runs that equal the end of `tokens`."""
    if len(tokens) <= _SHORTEST_MATCH:
        return None
    ends = np.flatnonzero((tokens[1:-1] == tokens[-1]) & (tokens[:-2] == tokens[-2])) + 2
    length = _SHORTEST_MATCH
    while len(ends) > _MOST_PLACES and length < _NARROWING_TOKENS:
        longer = ends[(ends > length) & (tokens[ends - length - 1] == tokens[-length - 1])]
        if not len(longer):
            return Match(int(ends[-1]), length)
        ends, length = longer, length + 1
    if not len(ends):
        return None
    ends, back = ends[: -_MOST_PLACES - 1 : -1], np.arange(1, min(LONGEST_MATCH + 1, len(tokens)))
    places = ends[:, None] - back
    alike = (tokens[places] == tokens[-back]) & (places >= 0)
    lengths = np.logical_and.accumulate(alike, axis=1).sum(axis=1)
    return Match(int(ends[best := lengths.argmax()]), int(lengths[best]))
