"""What a step costs on one model and device, and the shapes of batch that follow. Pure."""

import math
from bisect import bisect_left
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvfs.engine.messages import TILE

# Kernels like some sizes and not others, so only these are measured, and chosen.
SIZES = 1, 2, 4, 8, 16, 32, TILE
# Less may be the measurement's noise, or a chance that was guessed too high.
_SHAPE_GAIN, _DRAFT_GAIN = 1.05, 1.15


@dataclass(frozen=True)
class Costs:
    """Seconds for a batch of each size, with the logits of all its tokens."""

    sizes: list[int]
    fixed: list[float]
    deep: list[float]  # for each token that comes before it
    row: float  # the part that is one token's logits
    fewest_for_products: int = TILE  # tokens, from which attention is faster that way

    def seconds(self, count: int, depth: int) -> float:
        """Between measured sizes it follows the two nearest, of which a tile is never one."""
        sizes = self.sizes
        upper = bisect_left(sizes, count)
        if sizes[upper : upper + 1] == [count]:
            return self._measured(upper, depth)
        upper = min(upper, bisect_left(sizes, TILE) - 1)
        low, high = self._measured(upper - 1, depth), self._measured(upper, depth)
        slope = max(high - low, 0) / (sizes[upper] - sizes[upper - 1])
        return high + slope * (count - sizes[upper])

    def padding(self, count: int, depth: int) -> int:
        """How many throwaway tokens make a batch faster, by filling a tile."""
        return (TILE - count) * (self._padded(count, depth) < self.seconds(count, depth))

    def is_worth_sharing(self, sequences: int) -> bool:
        """A processor's kernel for a few tokens can be slower than its kernel for one."""
        return self.seconds(sequences, 0) < _SHAPE_GAIN * sequences * self.fixed[0]

    def draft_length(self, chances: NDArray[np.float64], depth: int, sharers: int) -> int:
        """`chances` are those of each drafted token, if all before it were right.

        A draft has a step to itself. Without one, `sharers` sequences would share a step.
        """
        expected = [1, *(1 + chances.cumprod().cumsum()).tolist()]
        token_seconds = (
            min(self.seconds(sharers, 0) / sharers, self.fixed[0]) + self.deep[0] * depth
        )
        best, most = 0, _DRAFT_GAIN
        for count in (min(size, len(expected)) for size in self.sizes[1:] if len(chances)):
            seconds = min(self.seconds(count, depth), self._padded(count, depth))
            if (gain := expected[count - 1] * token_seconds / seconds) > most:
                best, most = count - 1, gain
        return best

    def _measured(self, place: int, depth: int) -> float:
        return self.fixed[place] + self.deep[place] * depth

    def _padded(self, count: int, depth: int) -> float:
        if not count < TILE == self.sizes[-1]:
            return math.inf
        return _SHAPE_GAIN * (self._measured(-1, depth) - self.row * (TILE - count))
