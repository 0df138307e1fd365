"""The order in which blobs are evicted."""

import heapq
from collections.abc import Iterator

from kvfs.store.holds import Ledger
from kvfs.store.index import Blob
from kvfs.store.keys import Key, Kind

_Rank = tuple[float, int, bool, Key]


def _rank(blob: Blob) -> _Rank:
    """The oldest first, then the furthest from the start, checkpoints before chunks."""
    return blob.used, -blob.label.start, blob.label.kind is Kind.CHUNK, blob.key


class EvictionQueue:
    """A heap that is corrected as it is read, so that using a blob costs nothing here.

    A safe blob leaves the heap when it surfaces and returns when it is loosened. That keeps
    one eviction cheap however much is pinned.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._heap: list[_Rank] = []
        self._ranks: dict[Key, _Rank] = {}

    def offer(self, blob: Blob) -> None:
        if blob.key not in self._ranks:
            self._ranks[blob.key] = _rank(blob)
            heapq.heappush(self._heap, self._ranks[blob.key])

    def forget(self, key: Key) -> None:
        self._ranks.pop(key, None)
        if len(self._heap) > 2 * len(self._ranks) + 1024:
            self._heap = sorted(self._ranks.values())

    def victims(self, size: int) -> list[Blob] | None:
        """The blobs to evict in order to free `size` bytes, or None if all would not do."""
        chosen: list[Blob] = []
        for blob in self._pop():
            chosen.append(blob)
            size -= blob.size
            if size <= 0:
                return chosen
        for blob in chosen:
            self.offer(blob)
        return None

    def _pop(self) -> Iterator[Blob]:
        while self._heap:
            rank = heapq.heappop(self._heap)
            key = rank[-1]
            if self._ranks.get(key) is not rank:
                continue
            del self._ranks[key]
            blob = self._ledger.index[key]
            if self._ledger.is_safe(key):
                continue
            if rank == _rank(blob):
                yield blob
            else:
                self.offer(blob)
