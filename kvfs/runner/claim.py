"""The stored state that a prefix or a request keeps for itself."""

from collections.abc import Callable, Collection, Iterable, Sequence, Set
from typing import NamedTuple

from kvfs.runner.checkpoints import OPENING_SPAN, Placement, most_checkpoints
from kvfs.store.holds import Grip
from kvfs.store.keys import Chain, Key
from kvfs.store.store import Store

_MAX_BRANCHES = 8


class Stake(NamedTuple):
    """What is stored of a claim."""

    keys: Sequence[Key] = ()
    used: float = 0.0
    opening: Sequence[Key] = ()  # near the end of the first text
    branches: Sequence[Key] = ()  # where others parted, the newest first


class Claim:
    """The keys that are held, and the checkpoints among them that thinning must spare."""

    def __init__(self, store: Store, stake: Stake | None = None, owner: object = None) -> None:
        stake = stake or Stake()
        self.opening, self.branches = list(stake.opening), list(stake.branches)
        self.changed: Callable[[], None] = lambda: None
        self.released = False
        self._held = store.hold(stake.keys, used=stake.used, owner=owner)

    @property
    def keys(self) -> Set[Key]:
        return self._held.keys

    @property
    def used(self) -> float:
        return self._held.used

    @property
    def stake(self) -> Stake:
        return Stake(list(self.keys), self.used, self.opening, self.branches)

    def touch(self) -> None:
        self._held.touch()

    def pin(self, pinned: bool) -> None:
        self._held.regrip(Grip.PINNED if pinned else Grip.LOOSE)

    def add(self, keys: Iterable[Key]) -> None:
        self._hold({*self.keys, *keys})

    def drop(self, keys: Iterable[Key]) -> None:
        self._hold(set(self.keys).difference(keys))

    def follow(self, chain: Chain, checkpoints: Iterable[Key]) -> None:
        """Hold a new text's chunks and checkpoints, in place of the last one's."""
        self._hold({*chain.keys, *checkpoints})

    def inherit(self, other: "Claim") -> None:
        self.opening = self.opening or other.opening
        for key in reversed(other.branches):
            self.add_branch(key)

    def add_branch(self, key: Key) -> None:
        self.branches = [key, *(other for other in self.branches if other != key)][:_MAX_BRANCHES]

    def expect(self, chain: Chain, positions: Iterable[int]) -> None:
        """Hold checkpoints that are about to be written."""
        self.add(chain.checkpoint(position).key for position in positions)

    def settle(self, chain: Chain, placement: Placement, marks: Collection[int]) -> None:
        """Let go of the checkpoints that a finished prefill has made needless."""
        keys = {position: chain.checkpoint(position).key for position in sorted(placement.keep)}
        if not self.opening:
            self.opening = [
                key for at, key in keys.items() if at >= len(chain) - OPENING_SPAN or at in marks
            ]
        # A fork or an import computed nothing, and keeps what its original had.
        if placement.write or len(self.keys) - len(chain.keys) > most_checkpoints(len(chain)):
            self._hold({*chain.keys, *keys.values()})
        self.changed()

    def release(self) -> None:
        self.released = True
        self._held.release()

    def _hold(self, keys: set[Key]) -> None:
        if not self.released:
            self._held.replace(keys)
            self.opening = [key for key in self.opening if key in keys]
            self.branches = [key for key in self.branches if key in keys]
            self.changed()
