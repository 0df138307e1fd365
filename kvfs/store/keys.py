"""How blobs are named. A prefix's keys follow from the fingerprint and its tokens alone."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple, Self

from kvfs.tokens import TOKEN_BYTES, Tokens

CHUNK_TOKENS = 256
KEY_BYTES = 20
Key = bytes


def _hash(data: bytes) -> Key:
    return hashlib.sha256(data).digest()[:KEY_BYTES]


class Kind(StrEnum):
    """The values are the file name extensions."""

    CHUNK = "kv"
    CHECKPOINT = "ckpt"


@dataclass(frozen=True)
class Fingerprint:
    """The weights and every setting that shapes state, as canonical JSON."""

    text: str

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        return cls(json.dumps(settings, sort_keys=True, separators=(",", ":")))

    @cached_property
    def key(self) -> Key:
        return _hash(self.text.encode())

    @cached_property
    def settings(self) -> dict[str, Any]:
        return dict(json.loads(self.text))

    def difference(self, other: Self) -> str:
        """What `other` has that this one does not, in words."""
        ours, theirs = self.settings, other.settings
        return ", ".join(
            f"{name} is {theirs.get(name)} there and {ours.get(name)} here"
            for name in sorted(ours.keys() | theirs.keys())
            if ours.get(name) != theirs.get(name)
        )


class Label(NamedTuple):
    """Which state a blob holds: that of `tokens`, which follow the full chunk `parent`."""

    kind: Kind
    parent: Key
    start: int
    tokens: bytes

    @property
    def key(self) -> Key:
        return _hash(f"{self.kind}:{self.start}:".encode() + self.parent + self.tokens)

    @property
    def end(self) -> int:
        return self.start + len(self.tokens) // TOKEN_BYTES

    @property
    def name(self) -> str:
        """Its name in a prefix's chunks directory."""
        if self.kind is Kind.CHUNK:
            return f"{self.start // CHUNK_TOKENS:06d}.{self.kind}"
        return f"{self.end:08d}.{self.kind}"


class Chain:
    """A sequence of tokens with the labels and keys of its chunks."""

    def __init__(self, fingerprint: Fingerprint, tokens: Tokens) -> None:
        self.fingerprint = fingerprint
        self.tokens = tokens
        self.chunks: list[Label] = []
        self.keys: list[Key] = []
        for start in range(0, len(tokens), CHUNK_TOKENS):
            self.chunks.append(self.label(Kind.CHUNK, start, start + CHUNK_TOKENS))
            self.keys.append(self.chunks[-1].key)

    def __len__(self) -> int:
        return len(self.tokens)

    def parent(self, start: int) -> Key:
        """The key of the full chunk that ends at `start`."""
        return self.keys[start // CHUNK_TOKENS - 1] if start else self.fingerprint.key

    def label(self, kind: Kind, start: int, end: int) -> Label:
        return Label(kind, self.parent(start), start, self.tokens[start:end].tobytes())

    def checkpoint(self, position: int) -> Label:
        return self.label(Kind.CHECKPOINT, chunk_start(position), position)

    def contains(self, label: Label) -> bool:
        """Whether a blob describes these tokens, or a beginning of them."""
        return label.end <= len(self) and label == self.label(label.kind, label.start, label.end)


def chunk_start(position: int) -> int:
    return position - position % CHUNK_TOKENS
