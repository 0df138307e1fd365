"""Measuring what steps cost. It is done once for a model and device, and then remembered."""

import time

import numpy as np

from kvfs.engine.costs import SIZES, Costs
from kvfs.engine.messages import TILE, Span
from kvfs.engine.native.context import Context
from kvfs.engine.settings import Mode

_DEPTH = 2048
_AGENTS_DEPTH = 8192  # where the way of attention matters, and so where it is chosen
_ENOUGH_SECONDS, _MOST_ROUNDS = 3, 3
_SMALL, _SMALL_REPEATS = 4, 3  # these decide most, and cost least


def measure(context: Context, cells: int, vocabulary_size: int) -> Costs:
    """Of an empty context that can take tokens back. Noise only adds, so the least time counts."""
    most, timer = context.most_back + 1, _Timer(context, cells, vocabulary_size)
    sizes = sorted({most, *(size for size in SIZES if size < most)})
    tried = [size for size in sizes if size <= _SMALL] if context.can_take_attention else []
    fewest = context.attention.fewest_tokens = next(filter(timer.favours_products, tried), TILE)
    near, far = timer.reachable(TILE), timer.reachable(_DEPTH)
    rounds, deadline = list[list[float]](), time.perf_counter() + _ENOUGH_SECONDS
    while len(rounds) < _MOST_ROUNDS and time.perf_counter() < deadline:
        steps = [timer.least(depth, size, size) for depth in (near, far) for size in sizes]
        rounds.append([*steps, timer.least(near, most, 1)])
    context.drop(0)
    context.attention.repeated_rows = 0
    *least, one_row = np.min(rounds, axis=0)
    shallow, deeper = np.reshape(least, (2, -1))
    deep = np.maximum(deeper - shallow, 0) / max(far - near, 1)
    row = np.clip(shallow[-1] - one_row, 0, shallow[-1] / 2) / (most - 1)
    # Below a tile, more tokens never take less time.
    for times in shallow, deep:
        times[:-1] = np.maximum.accumulate(times[:-1])
    return Costs(sizes, shallow.tolist(), deep.tolist(), float(row), fewest)


class _Timer:
    def __init__(self, context: Context, cells: int, vocabulary_size: int) -> None:
        self._context, self._cells, self._position = context, cells, TILE
        # A mixture of experts reads more weights for tokens that differ.
        self._tokens = [(7919 * n + 40) % vocabulary_size for n in range(TILE)]
        context.decode([Span(0, 0, self._tokens, 0)])
        self._chunk = context.save_chunk(0, 0, TILE)
        self._checkpoint = context.save_checkpoint(0) if context.mode is Mode.CHECKPOINTS else None

    def reachable(self, depth: int) -> int:
        return max(min(depth, self._cells - 2 * TILE) // TILE, 1) * TILE

    def least(self, depth: int, size: int, rows: int) -> float:
        self._go_to(depth)
        return min(self._step(size, rows) for _ in range(_SMALL_REPEATS if size <= _SMALL else 1))

    def favours_products(self, size: int) -> bool:
        def step(fewest_for_products: int) -> float:
            self._context.attention.fewest_tokens = fewest_for_products
            return self._step(size, 1)

        self._go_to(self.reachable(_AGENTS_DEPTH))
        flash, products = np.min([(step(TILE), step(size)) for _ in range(_SMALL_REPEATS)], axis=0)
        return bool(products < flash)

    def _go_to(self, depth: int) -> None:
        """Attention costs the same whatever it reads, so one chunk many times makes the depth."""
        self._context.drop(0)
        for _ in range(depth // TILE):
            self._context.load_chunk(0, self._chunk, 0, TILE)
        if self._checkpoint:
            self._context.load_checkpoint(0, self._checkpoint)
        self._position, self._context.attention.repeated_rows = TILE, depth - TILE

    def _step(self, size: int, rows: int) -> float:
        started = time.perf_counter()
        self._context.decode([Span(0, self._position, self._tokens[:size], rows)])
        self._position += size
        return time.perf_counter() - started
