"""Who wants which blobs. A blob that nobody holds is deleted."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Set
from enum import Enum, auto
from typing import Self

from kvfs.store.index import Index
from kvfs.store.keys import Key


class Grip(Enum):
    LOOSE = auto()  # eviction may take the blobs
    IN_USE = auto()  # safe until some work ends
    PINNED = auto()  # safe until the user says otherwise


class Ledger:
    """The holds on each key, whether or not its blob is present."""

    def __init__(self, index: Index, loosened: Callable[[Iterable[Key]], None]) -> None:
        self.index = index
        self.loosened = loosened
        self.holders: dict[Key, set[Hold]] = {}
        self.gripped: dict[Grip, Counter[Key]] = {Grip.IN_USE: Counter(), Grip.PINNED: Counter()}

    def is_safe(self, key: Key) -> bool:
        return any(key in counts for counts in self.gripped.values())

    def last_use(self, key: Key) -> float:
        return max(hold.used for hold in self.holders[key])

    def count(self, keys: Iterable[Key], grip: Grip, change: int) -> None:
        if (counts := self.gripped.get(grip)) is None:
            return
        for key in keys:
            counts[key] += change
            if not counts[key]:
                del counts[key]


class Hold:
    """A set of keys with a last-use time. As a context manager, it is released on exit."""

    def __init__(self, ledger: Ledger, grip: Grip, used: float, owner: object) -> None:
        self.used = used
        self.owner = owner
        self._ledger = ledger
        self._grip = grip
        self._keys: set[Key] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    @property
    def keys(self) -> Set[Key]:
        return self._keys

    def add(self, keys: Iterable[Key]) -> None:
        new = set(keys) - self._keys
        self._keys |= new
        self._ledger.count(new, self._grip, +1)
        for key in new:
            self._ledger.holders.setdefault(key, set()).add(self)
        self._refresh(new)

    def drop(self, keys: Iterable[Key]) -> None:
        old = self._keys.intersection(keys)
        self._keys -= old
        self._ledger.count(old, self._grip, -1)
        for key in old:
            self._ledger.holders[key].remove(self)
            if not self._ledger.holders[key]:
                del self._ledger.holders[key]
        self._ledger.loosened(old)

    def replace(self, keys: Iterable[Key]) -> None:
        wanted = set(keys)
        self.add(wanted)
        self.drop(self._keys - wanted)

    def release(self) -> None:
        self.drop(self._keys)

    def touch(self) -> None:
        self.used = time.time()
        self._refresh(self._keys)

    def regrip(self, grip: Grip) -> None:
        if grip is not self._grip:
            self._ledger.count(self._keys, grip, +1)
            self._ledger.count(self._keys, self._grip, -1)
            self._grip = grip
            self._ledger.loosened(self._keys)

    def _refresh(self, keys: Iterable[Key]) -> None:
        for key in keys:
            if (blob := self._ledger.index.get(key)) and blob.used < self.used:
                blob.used = self.used
