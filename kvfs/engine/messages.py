"""The plain values that pass between the daemon and its children. State and logits never do."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from kvfs.errors import Failed, KvfsError
from kvfs.guide import Guide

if TYPE_CHECKING:  # the tokenizer's process has no other use for numpy
    from kvfs.tokens import Tokens

# The CPU's tiled attention starts at this many tokens.
TILE = 64
# A child shares a small file with the daemon: the key of the blob that it is loading, then a flag.
NUDGE_OFFSET = 20


@dataclass(frozen=True)
class Lexicon:
    """A vocabulary's tokens. Only cutting text into them needs llama.cpp."""

    pieces: list[bytes]
    controls: dict[int, str]  # with their spellings
    user_defined: list[str]  # which llama.cpp finds even in plain text
    strips_left: set[int]  # the controls that swallow the whitespace before them
    strips_right: set[int]
    turn_ends: set[int]
    first: int | None  # the BOS, if the model wants it added
    bos_text: str
    eos_text: str


@dataclass(frozen=True)
class Sampling:
    """The options that choose a token."""

    max_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int | None
    presence_penalty: float
    frequency_penalty: float
    repeat_penalty: float
    logit_bias: dict[int, float]
    grammar: str | None
    json_schema: dict[str, Any] | None
    draft: bool
    alternatives: int | None  # to report with each token's logprob. None for no logprobs
    choices: Sequence[Sequence[int]] = ()  # to be scored, in place of any drawing
    guide: Guide | None = None


class Resumption(NamedTuple):
    """All that a new engine needs to go on with a generation."""

    sampling: Sampling
    limit: int
    tokens: Sequence[int]  # those generated so far
    history: "Tokens"  # the prompt, and then those


class Span(NamedTuple):
    """Tokens that continue a sequence at position `start`."""

    sequence: int
    start: int
    tokens: "Tokens | list[int]"
    rows: int  # how many of the last ones need logits


class Drawn(NamedTuple):
    token: int
    may_end: bool  # whether the text so far is whole by its grammar or schema
    odds: Sequence[tuple[int, float]] = ()  # its own logprob, and then the likeliest tokens'


@dataclass
class Drew:
    """What one generation got. All of its tokens but the last are in the context."""

    tokens: list[Drawn | KvfsError]
    drafted: int = 0
    accepted: int = 0
    scores: list[float] | None = None  # the logprob of each choice, once all are known


class Decoded(NamedTuple):
    drew: list[Drew]
    seconds: float
    steps: int = 1


class NoRoom(Exception):
    """The context has too few free cells. Nothing was changed.

    A restore that fails on malformed state looks the same.
    """


class NotANumber(Failed):
    """Logits that are no numbers, which damaged state can cause."""


class Unusable(Exception):
    """A blob is damaged, or llama.cpp would not take it, which lack of cells also causes."""

    def __init__(self, key: bytes, damaged: bool) -> None:
        self.key = key
        self.damaged = damaged
