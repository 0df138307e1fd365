"""How many of a model's layers to put on the GPUs. Pure.

llama.cpp counts the output as one more layer, takes layers from the end, and deals them out to the
GPUs in order.
"""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from kvfs.engine.settings import Settings
from kvfs.sizes import GIB

# What is left free on each GPU for llama.cpp's working buffers, whose size only a try shows.
_MARGINS = GIB, 2 * GIB, 4 * GIB
_LAYER = re.compile(r"blk\.(\d+)\.")
_EMBEDDING, _OUTPUT = "token_embd.weight", "output.weight"


class Survey(NamedTuple):
    free: Sequence[int]  # bytes, on each GPU
    tensors: dict[str, int]  # bytes, by name


def layer_counts(survey: Survey, settings: Settings, context_bytes: int) -> list[int]:
    """The counts to try, until one loads. All layers are tried if they fit with no margin."""
    sizes = layer_sizes(survey, settings, context_bytes)

    def most(margin: int) -> int:
        room = [max(free - margin, 0) for free in survey.free]
        counts = range(len(sizes), 0, -1)
        shares = settings.tensor_split or survey.free
        return next((count for count in counts if _fits(sizes[-count:], shares, room)), 0)

    everything = {most(0)} & {len(sizes)}
    return sorted({*everything, *map(most, _MARGINS), 0}, reverse=True)


def layer_sizes(survey: Survey, settings: Settings, context_bytes: int) -> list[int]:
    """What each layer would take of a GPU, with an even part of the context."""
    tensors, overrides, sizes = dict(survey.tensors), settings.overrides, Counter[int]()
    tensors.setdefault(_OUTPUT, tensors.pop(_EMBEDDING, 0))  # which serves as both, if need be
    for name, size in tensors.items():
        buffer = next((to for pattern, to in overrides if re.search(pattern, name)), None)
        sizes[int(layer[1]) if (layer := _LAYER.match(name)) else -1] += size * (buffer != "CPU")
    count = max(sizes) + 1
    return [*(sizes[layer] + context_bytes // count for layer in range(count)), sizes[-1]]


def _fits(sizes: Sequence[int], shares: Sequence[float], room: Sequence[int]) -> bool:
    ends, left = list(accumulate(shares[: len(room)])), list(room)
    for number, size in enumerate(sizes):
        left[min(bisect_right(ends, ends[-1] * number / len(sizes)), len(ends) - 1)] -= size
    return min(left) >= 0
