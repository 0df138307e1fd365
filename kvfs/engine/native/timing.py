"""Measuring what steps cost. It is done once for a model and device, and then remembered."""

import math
import time

import numpy as np

from kvfs.engine.costs import SIZES, Costs
from kvfs.engine.messages import TILE, Span
from kvfs.engine.native.context import Context
from kvfs.engine.settings import Mode

_DEPTH = 2048
_ENOUGH_SECONDS, _MOST_ROUNDS = 3, 3
_SMALL, _SMALL_REPEATS = 4, 3  # these decide most, and cost least
_MOST_TRIED, _TIE = 8, 1.03


def measure(context: Context, cells: int, vocabulary_size: int) -> Costs:
    """Of an empty context that can take tokens back. Noise only adds, so the least time counts."""
    most = context.most_back + 1
    sizes = sorted({most, *(size for size in SIZES if size < most)})
    # A mixture of experts reads more weights for tokens that differ.
    tokens = [(7919 * n + 40) % vocabulary_size for n in range(TILE)]
    context.decode([Span(0, 0, tokens, 0)])
    chunk = context.save_chunk(0, 0, TILE)
    checkpoint = context.save_checkpoint(0) if context.mode is Mode.CHECKPOINTS else None

    def seconds(copies: int, size: int, rows: int) -> float:
        """Attention costs the same whatever it reads, so one chunk many times makes the depth."""
        context.drop(0)
        for _ in range(copies):
            context.load_chunk(0, chunk, 0, TILE)
        if checkpoint:
            context.load_checkpoint(0, checkpoint)
        times = []
        for repeat in range(_SMALL_REPEATS if size <= _SMALL else 1):
            started = time.perf_counter()
            context.decode([Span(0, TILE + repeat * size, tokens[:size], rows)])
            times.append(time.perf_counter() - started)
        return min(times)

    def are_products_faster(size: int) -> bool:
        """A tie is theirs, since their lead grows with the depth."""
        times = {TILE: math.inf, size: math.inf}
        for way in [*times] * 2:
            context.attention.fewest_tokens = way
            times[way] = min(times[way], seconds(copies, size, 1))
        return times[size] < _TIE * times[TILE]

    copies = max(min(_DEPTH, cells - 2 * TILE) // TILE, 2)
    tried = [size for size in sizes if size <= _MOST_TRIED] * context.can_take_attention
    context.attention.fewest_tokens = fewest = next(filter(are_products_faster, tried), TILE)
    rounds, deadline = list[list[float]](), time.perf_counter() + _ENOUGH_SECONDS
    while len(rounds) < _MOST_ROUNDS and time.perf_counter() < deadline:
        steps = [seconds(count, size, size) for count in (1, copies) for size in sizes]
        rounds.append([*steps, seconds(1, most, 1)])
    context.drop(0)
    *least, one_row = np.min(rounds, axis=0)
    shallow, far = np.reshape(least, (2, -1))
    deep = np.maximum(far - shallow, 0) / ((copies - 1) * TILE)
    row = np.clip(shallow[-1] - one_row, 0, shallow[-1] / 2) / (most - 1)
    # Below a tile, more tokens never take less time.
    for times in shallow, deep:
        times[:-1] = np.maximum.accumulate(times[:-1])
    return Costs(sizes, shallow.tolist(), deep.tolist(), float(row), fewest)
