"""Matching patterns in text that arrives in pieces.

A reader is a generator that yields when it needs more text. Nothing is decided while more text
could change the decision, so the result never depends on how the text was cut.
"""

from collections.abc import Callable, Generator, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeVar

import regex

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
Sink = Callable[[str], object]

_NEVER = "\ud800"  # no decoded text has it


class Malformed(Exception):
    """The text does not go on as it must."""


class Pattern(NamedTuple):
    kind: str
    whole: regex.Pattern[str]
    unfinished: regex.Pattern[str]  # matches in part for as long as the whole could go on
    commits: int | None  # from this length on, a match that is cut off counts


class Found(NamedTuple):
    kind: str
    match: regex.Match[str]

    @property
    def end(self) -> int:
        """A group named `next` is looked at, but left."""
        looks = "next" in self.match.re.groupindex and not self.match.partial
        return self.match.start("next") if looks else self.match.end()


@lru_cache(maxsize=1024)
def compiled(kind: str, source: str, commits: int | None = None) -> Pattern:
    return Pattern(kind, regex.compile(source), regex.compile(f"(?:{source}){_NEVER}"), commits)


class Cursor:
    def __init__(self, text: str = "", *, ended: bool = False) -> None:
        self.text, self.at = text, 0
        self.ended = ended
        self.cut = False  # whether a limit ended it, and not its writer
        self.ran_out = False  # whether more text could have changed the last decision

    @property
    def is_spent(self) -> bool:
        return self.ended and not self.text[self.at :].strip()

    def match(self, patterns: Sequence[Pattern]) -> Reading[Found | None]:
        """The longest that starts here."""
        while True:
            begun = (p.unfinished.match(self.text, self.at, partial=True) for p in patterns)
            self.ran_out = any(begun)
            if self.ended or not self.ran_out:
                break
            yield
        return self._take(self._best(patterns, regex.Pattern.match))

    def expect(self, patterns: Sequence[Pattern]) -> Reading[Found]:
        if (found := (yield from self.match(patterns))) is None:
            raise Malformed
        return found

    def find(self, patterns: Sequence[Pattern], sink: Sink) -> Reading[Found | None]:
        """The first, or None at the end. The text before it goes to `sink` as it comes."""
        while True:
            found, text = self._best(patterns, regex.Pattern.search), self.text
            doubts = () if self.ended else self._doubts(patterns)
            sure = min(doubts, default=len(text))
            decided = found is not None and (self.ended or found.match.start() < sure)
            if (end := found.match.start() if found and decided else sure) > self.at:
                sink(text[self.at : end])
                self.at = end
            if decided or self.ended:
                self.ran_out = found is None
                return self._take(found)
            yield

    def _doubts(self, patterns: Sequence[Pattern]) -> Iterable[int]:
        begun = (
            pattern.unfinished.search(self.text, self.at, partial=True) for pattern in patterns
        )
        return (match.start() for match in begun if match)

    def _best(
        self, patterns: Sequence[Pattern], look: Callable[..., regex.Match[str] | None]
    ) -> Found | None:
        found = []
        for kind, whole, _, commits in patterns:
            match = look(whole, self.text, self.at, partial=self.cut and commits is not None)
            if match and not (match.partial and len(match[0].strip()) < (commits or 1)):
                found.append(Found(kind, match))
        return min(found, key=lambda one: (one.match.start(), -one.match.end()), default=None)

    def _take(self, found: Found | None) -> Found | None:
        if found:
            self.at = found.end
        return found
