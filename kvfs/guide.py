"""What a chat's format asks of the sampler. Plain values, which pass to the engine's process."""

from collections.abc import Sequence
from typing import NamedTuple

# Unbounded whitespace would let a model idle until its tokens run out.
JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class Part(NamedTuple):
    """Rules that define `name`, and looser ones for when they cannot be enforced."""

    name: str
    strict: str
    loose: str


class Grammar(NamedTuple):
    """In llguidance's Lark."""

    rules: str
    parts: tuple[Part, ...] = ()


class Budget(NamedTuple):
    """How long reasoning may be. Before an answer of a set form, it must leave room for that."""

    tokens: int
    opens: str  # empty if the prompt has opened it
    ends: Sequence[str]
    closing: Sequence[int]


class Guide(NamedTuple):
    grammars: Sequence[Grammar]  # the reply follows any one of them
    markers: str  # the control tokens that occur in this count as text
    budget: Budget | None = None
