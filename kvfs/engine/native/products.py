"""A flash-attention node's result as two matrix products, which read the cache only once.

All the tokens and heads that share a head of the cache are one matrix of queries.
"""

import ctypes
import mmap
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvfs.engine.native.graph import F16, F32, I32, Graph, Tensor, add_sinks, row_bytes
from kvfs.sizes import MIB

Rows = NDArray[np.int32]

_FLOAT = 4
_PADDING = 256  # of the number of rows, so that one graph serves many steps
_LEAST_WORK = 1024  # tokens times rows. Less is done before a graph has started
_MOST_SCORES, _BLOCK_BYTES = 16 * 2**20, 4 * MIB
_ANY_LENGTH = 2**31  # of the cache, since ggml only checks rows against it
# All graphs work in the same memory, of which only the pages that are used cost anything.
_memory = mmap.mmap(-1, _BLOCK_BYTES + _MOST_SCORES * _FLOAT, mmap.MAP_PRIVATE)
_block = ctypes.addressof(ctypes.c_char.from_buffer(_memory))
_scores = _block + _BLOCK_BYTES


def can_attend(node: Tensor) -> bool:
    """Whether `Products` knows all that the node asks for, and has enough work to gain by."""
    _, keys, values, mask, _, lists = node.inputs(6)
    _scale, bias, cap, _precision, *others = node.parameters[:]
    return bool(
        lists
        and lists.shape[0] * node.shape[2] > _LEAST_WORK
        and not (bias or cap or any(others))
        and mask
        and mask.shape[2] == 1
        and _most_tokens(node, lists.shape[0])
        and keys.shape[2] == values.shape[2]
        and all(one.strides[2] == row_bytes(one.type, one.shape[0]) for one in (keys, values))
    )


class Products:
    """For one decode, in which all layers have the same few lists of rows."""

    def __init__(self, threads: int) -> None:
        self._threads, self._rows = threads, dict[int, Rows]()

    def attend(self, node: Tensor) -> None:
        """Each slice of a node is some tokens, with a list of the cache's rows that they read."""
        queries, keys, values, mask, sinks, lists = node.inputs(6)
        tokens, slices = node.shape[2:]
        scale = ctypes.c_float.from_buffer(node.parameters).value
        layouts = _Layout.of(queries), _Layout.of(keys), _Layout.of(values)
        common = scale, mask.strides[1], bool(sinks), *layouts
        for number in range(slices):
            rows = self._listed(lists.address(number, 0, 0), lists.shape[0])
            for first in range(0, tokens, most := _most_tokens(node, len(rows))):
                plan = _plan(_Task(count := min(most, tokens - first), len(rows), *common))
                plan.rows[:] = rows
                plan.queries.data = queries.address(first, 0, number)
                plan.mask.data = mask.address(first, 0, number % mask.shape[3])
                plan.keys.data, plan.values.data = keys.data, values.data
                plan.sinks.data = sinks and sinks.data
                plan.graph.compute(self._threads)
                size = count * node.strides[2]
                ctypes.memmove(node.address(0, first, number), plan.result.data, size)

    def _listed(self, address: int, length: int) -> Rows:
        """Padding is masked, but has to hold numbers, which another sequence's rows may not."""
        if address not in self._rows:
            memory = (ctypes.c_int32 * length).from_address(address)
            rows = np.frombuffer(memoryview(memory), np.int32)
            last = int(np.flatnonzero(rows >= 0)[-1])
            rows = rows[: (last // _PADDING + 1) * _PADDING]
            self._rows[address] = np.where(rows < 0, rows[last], rows)
        return self._rows[address]


def _most_tokens(node: Tensor, rows: int) -> int:
    """That fit the memory at once. Each has scores for each head, and a mask."""
    return int(_MOST_SCORES // (rows * (node.shape[1] + 1)))


class _Layout(NamedTuple):
    """Of queries, keys or values."""

    type: int
    width: int  # of a head
    heads: int
    strides: tuple[int, int]  # from token to token, and from head to head

    @classmethod
    def of(cls, tensor: Tensor) -> "_Layout":
        strides = tensor.strides
        return cls(tensor.type, tensor.shape[0], tensor.shape[2], (strides[1], strides[2]))


class _Task(NamedTuple):
    tokens: int
    rows: int
    scale: float
    mask_stride: int
    has_sinks: bool
    queries: _Layout
    keys: _Layout
    values: _Layout


class _Plan:
    """The graph for a task. Its inputs are pointed at a layer's before each use."""

    def __init__(self, task: _Task) -> None:
        tokens, rows, _, mask_stride, _, queries, keys, values = self._task = task
        widest = max(cache.width * cache.heads for cache in (keys, values))
        self._block_rows = _BLOCK_BYTES // (widest * _FLOAT) // 32 * 32
        self._columns = tokens * queries.heads // keys.heads
        self.graph = graph = Graph(most_tensors=32 + 16 * (rows // self._block_rows + 1))
        self.rows = np.empty(rows, np.int32)
        self.queries = graph.given(F32, (queries.width, tokens, queries.heads), queries.strides)
        self.keys, self.values = (
            graph.given(cache.type, (cache.width * cache.heads, _ANY_LENGTH), cache.strides[:1])
            for cache in (keys, values)
        )
        self.mask = graph.given(F16, (rows, tokens), [mask_stride])
        self.sinks = graph.given(F32, [queries.heads])
        self._score()
        self._normalize()
        self.result = self._weigh()

    def _score(self) -> None:
        graph, keys = self.graph, self._task.keys
        queries = graph.reshape_3d(graph.cont(self.queries), keys.width, self._columns, keys.heads)
        for block, scores in self._blocks(self.keys, keys):
            graph.add_step(graph.mul_mat(block, queries), into=scores)

    def _normalize(self) -> None:
        graph, (tokens, rows, scale, *_), heads = self.graph, self._task, self._task.queries.heads
        mask = graph.cast(self.mask, F32)
        mask.data = _scores + _FLOAT * rows * tokens * heads
        scores = graph.add_inplace(graph.given(F32, (rows, tokens, heads), at=_scores), mask)
        if not self._task.has_sinks:  # which go by head, while threads share out only the tokens
            scores = graph.reshape_3d(scores, rows, tokens * heads, 1)
        weights = graph.soft_max_ext_inplace(scores, None, scale, 0)
        add_sinks(weights, self.sinks if self._task.has_sinks else None)
        graph.add_step(weights)

    def _weigh(self) -> Tensor:
        graph, task, total = self.graph, self._task, None
        for block, weights in self._blocks(self.values, task.values):
            part = graph.out_prod(block, graph.transpose(weights))
            graph.add_step(total := graph.add(total, part) if total else part)
        by_head = graph.reshape_3d(total, task.values.width, task.tokens, task.queries.heads)
        result: Tensor = graph.cont(graph.permute(by_head, 0, 2, 1, 3))
        graph.add_step(result)
        return result

    def _blocks(self, cache: Tensor, layout: _Layout) -> Iterator[tuple[Tensor, Tensor]]:
        """The rows as floats, as many at a time as stay in the processor's cache, each time with
        their part of the scores."""
        graph, rows, columns = self.graph, self._task.rows, self._columns
        for start in range(0, rows, self._block_rows):
            listed = self.rows[start : start + self._block_rows]
            block = graph.get_rows(cache, graph.given(I32, listed.shape, at=listed.ctypes.data))
            block.data = _block
            block = graph.reshape_3d(block, layout.width, layout.heads, len(listed))
            shape, strides = (len(listed), columns, layout.heads), (rows, rows * columns)
            scores = graph.given(
                F32, shape, [_FLOAT * n for n in strides], _scores + _FLOAT * start
            )
            yield graph.permute(block, 0, 2, 1, 3), scores


_plan = lru_cache(32)(_Plan)
