"""Which blobs are present, and which of them serve a given sequence of tokens."""

import itertools
import time
from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass, field

from kvfs.store.disk import BlobFile
from kvfs.store.keys import CHUNK_TOKENS, Chain, Fingerprint, Key, Kind, Label
from kvfs.tokens import shared_length, unpack_tokens


@dataclass(eq=False, slots=True)
class Blob:
    key: Key
    label: Label
    fingerprint: Fingerprint
    size: int
    mtime_ns: int
    ctime_ns: int = field(default_factory=time.time_ns)
    used: float = 0.0
    serial: int = field(default_factory=itertools.count().__next__)

    @property
    def file(self) -> BlobFile:
        return BlobFile(self.key, self.size, self.label.kind, self.label.start, self.label.end)


@dataclass(frozen=True)
class Match:
    """Chunks that hold the first `length` tokens. The last may be a sibling, of use in part."""

    chunks: list[Blob]
    length: int


def _tokens(blob: Blob) -> bytes:
    return blob.label.tokens


class Index:
    def __init__(self) -> None:
        self._blobs: dict[Key, Blob] = {}
        # Sorted by tokens, so that the longest match is next to where a query would go.
        self._children: dict[tuple[Kind, Key], list[Blob]] = {}

    def __contains__(self, key: Key) -> bool:
        return key in self._blobs

    def __getitem__(self, key: Key) -> Blob:
        return self._blobs[key]

    def __iter__(self) -> Iterator[Blob]:
        return iter(self._blobs.values())

    def get(self, key: Key) -> Blob | None:
        return self._blobs.get(key)

    def add(self, blob: Blob) -> None:
        self._blobs[blob.key] = blob
        family = blob.label.kind, blob.label.parent
        insort(self._children.setdefault(family, []), blob, key=_tokens)

    def remove(self, blob: Blob) -> None:
        del self._blobs[blob.key]
        family = blob.label.kind, blob.label.parent
        siblings = self._children[family]
        del siblings[siblings.index(blob, bisect_left(siblings, blob.label.tokens, key=_tokens))]
        if not siblings:
            del self._children[family]

    def match(self, chain: Chain) -> Match:
        """The longest unbroken run of chunks from the start of a chain."""
        chunks: list[Blob] = []
        for key, label in zip(chain.keys, chain.chunks, strict=True):
            if key not in self._blobs:
                shared, sibling = self._closest_sibling(label)
                return Match(chunks + sibling, label.start + shared)
            chunks.append(self._blobs[key])
        return Match(chunks, len(chain))

    def checkpoints(self, chain: Chain) -> dict[int, Blob]:
        """The checkpoints that lie on a chain, by position."""
        found: dict[int, Blob] = {}
        for start in range(0, len(chain) + 1, CHUNK_TOKENS):
            if siblings := self._children.get((Kind.CHECKPOINT, chain.parent(start))):
                ours = chain.tokens[start : start + CHUNK_TOKENS].tobytes()
                found |= {b.label.end: b for b in siblings if ours.startswith(b.label.tokens)}
        return found

    def _closest_sibling(self, label: Label) -> tuple[int, list[Blob]]:
        siblings = self._children.get((Kind.CHUNK, label.parent), [])
        place = bisect_left(siblings, label.tokens, key=_tokens)
        best: tuple[int, list[Blob]] = 0, []
        for blob in siblings[max(place - 1, 0) : place + 1]:
            shared = shared_length(unpack_tokens(label.tokens), unpack_tokens(blob.label.tokens))
            if shared > best[0]:
                best = shared, [blob]
        return best
