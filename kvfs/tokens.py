"""Sequences of token ids."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32]
TOKEN_BYTES = 4


def as_tokens(ids: Iterable[int]) -> Tokens:
    return np.fromiter(ids, "<i4")


def unpack_tokens(packed: bytes) -> Tokens:
    return np.frombuffer(packed, "<i4")


def shared_length(a: Tokens, b: Tokens) -> int:
    """How many tokens two sequences have in common at their start."""
    length = min(len(a), len(b))
    if length == 0:
        return 0
    differs = a[:length] != b[:length]
    first = int(differs.argmax())
    return first if differs[first] else length
