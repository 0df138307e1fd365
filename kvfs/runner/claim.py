"""The stored state that a prefix or a request keeps for itself."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

from kvfs.runner.checkpoints import OPENING_SPAN, Placement, most_checkpoints
from kvfs.store.holds import Hold
from kvfs.store.keys import Chain, Key

_MAX_BRANCHES = 8


@dataclass(eq=False)
class Claim:
    """A hold, and the checkpoints in it that thinning must spare."""

    hold: Hold
    opening: list[Key] = field(default_factory=list)  # near the end of the first text
    branches: list[Key] = field(default_factory=list)  # where others parted, the newest first
    changed: Callable[[], None] = lambda: None
    released: bool = False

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
        self._hold({*self.hold.keys, *(chain.checkpoint(position).key for position in positions)})

    def settle(self, chain: Chain, placement: Placement, marks: Collection[int]) -> None:
        """Let go of the checkpoints that a finished prefill has made needless."""
        keys = {position: chain.checkpoint(position).key for position in sorted(placement.keep)}
        if not self.opening:
            self.opening = [
                key for at, key in keys.items() if at >= len(chain) - OPENING_SPAN or at in marks
            ]
        # A fork or an import computed nothing, and keeps what its original had.
        if placement.write or len(self.hold.keys) - len(chain.keys) > most_checkpoints(len(chain)):
            self._hold({*chain.keys, *keys.values()})
        self.changed()

    def release(self) -> None:
        self.released = True
        self.hold.release()

    def _hold(self, keys: set[Key]) -> None:
        if not self.released:
            self.hold.replace(keys)
            self.opening = [key for key in self.opening if key in keys]
            self.branches = [key for key in self.branches if key in keys]
            self.changed()
