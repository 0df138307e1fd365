"""A flash-attention node's result as two matrix products, which read the cache only once.

All the tokens and heads that share a head of the cache are one matrix of queries. The shapes are
those of `ggml_flash_attn_ext_rows`, in which a slice is one sequence's part of a batch:

    queries        width, tokens, heads, slices
    keys, values   width, rows of the whole cache, heads of the cache
    kv_rows        the rows that a slice reads, slices
    mask           those rows, tokens, 1, slices
    the node       width, heads, tokens, slices
"""

import ctypes
import mmap
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache, cached
from numpy.typing import NDArray

from kvfs.engine.messages import TILE
from kvfs.engine.native.graph import F16, F32, I32, Graph, Tensor, add_sinks, row_bytes
from kvfs.sizes import MIB

_FLOAT = _INTEGER = 4
_PADDING = 256  # of the number of rows, so that one graph serves many steps
_LEAST_WORK = 1024  # tokens times rows. Less is done before a graph has started
_MOST_SCORES, _BLOCK_BYTES = 16 * 2**20, 4 * MIB
_ROWS_AT_ONCE = 32  # in ggml's kernels, which are slow for a remainder
_TENSORS, _TENSORS_A_BLOCK = 32, 16  # no fewer than a graph has, or ggml aborts
_ANY_LENGTH = 2**31  # of the cache, since ggml only checks rows against it
# All graphs keep what is large in the same memory, whose pages cost nothing until they are used.
_memory = mmap.mmap(-1, _BLOCK_BYTES + _MOST_SCORES * _FLOAT, mmap.MAP_PRIVATE)
_block = ctypes.addressof(ctypes.c_char.from_buffer(_memory))
_scores = _block + _BLOCK_BYTES


def is_enough_work(rows: int, tokens: int) -> bool:
    return rows * tokens > _LEAST_WORK


def can_attend(node: Tensor) -> bool:
    """Whether `attend` knows all that the node asks for, and has enough work to gain by."""
    _, keys, values, mask, _, kv_rows = node.inputs(6)
    if not (mask and kv_rows):  # latent attention has no list of rows
        return False
    rows, tokens = kv_rows.shape[0], node.shape[2]
    _scale, alibi, soft_cap, _precision, *sparseness_or_newer = node.parameters[:]
    return (
        is_enough_work(rows, tokens)
        and _most_tokens(node, rows) > 0
        and not (alibi or soft_cap or any(sparseness_or_newer))
        and mask.shape[2] == 1  # or else each head has its own
        and keys.shape[2] == values.shape[2]
        and _has_whole_rows(keys)
        and _has_whole_rows(values)
    )


def attend(node: Tensor, threads: int) -> None:
    queries, keys, values, mask, sinks, kv_rows = node.inputs(6)
    tokens, slices = node.shape[2:]
    scale = ctypes.c_float.from_buffer(node.parameters).value
    layer = _Layer(
        _Operand.of(queries), _Operand.of(keys), _Operand.of(values), scale, has_sinks=bool(sinks)
    )
    for number in range(slices):
        rows = _rows(ctypes.string_at(kv_rows.address(number, 0, 0), kv_rows.shape[0] * _INTEGER))
        most = _most_tokens(node, len(rows))
        for first in range(0, tokens, most):
            products = _products_for(layer, min(most, tokens - first), len(rows))
            products.rows[:] = rows
            products.queries.data = queries.address(first, 0, number)
            products.keys.data, products.values.data = keys.data, values.data
            products.mask.data = mask.address(first, 0, number % mask.shape[3])
            products.mask.strides = mask.strides
            products.sinks.data = sinks and sinks.data
            products.graph.compute(threads)
            size = products.tokens * node.strides[2]
            ctypes.memmove(node.address(0, first, number), products.result.data, size)


def _most_tokens(node: Tensor, rows: int) -> int:
    """That fit the memory at once. Each has scores for each head, and a mask."""
    return int(_MOST_SCORES // (rows * (node.shape[1] + 1)))


def _has_whole_rows(cache: Tensor) -> bool:
    """With their heads side by side. llama.cpp's copy of a cache of 32-bit floats has not."""
    return bool(cache.strides[2] == row_bytes(cache.type, cache.shape[0]))


@lru_cache(16)  # all layers have the same few lists
def _rows(kv_rows: bytes) -> NDArray[np.int32]:
    """Padding is masked, but has to hold numbers, which another sequence's rows may not."""
    rows = np.frombuffer(kv_rows, np.int32)
    last = int(np.flatnonzero(rows >= 0)[-1])
    rows = rows[: (last // _PADDING + 1) * _PADDING]
    return np.where(rows < 0, rows[last], rows)


class _Operand(NamedTuple):
    """How the queries, the keys or the values lie in memory."""

    type: int
    width: int  # of a head
    heads: int
    strides: tuple[int, int]  # from token to token, and from head to head

    @classmethod
    def of(cls, tensor: Tensor) -> "_Operand":
        strides = tensor.strides
        return cls(tensor.type, tensor.shape[0], tensor.shape[2], (strides[1], strides[2]))


class _Layer(NamedTuple):
    queries: _Operand
    keys: _Operand
    values: _Operand
    scale: float
    has_sinks: bool


class _Products:
    """A graph for all layers of one kind. Its inputs are pointed at a layer's before each use."""

    def __init__(self, layer: _Layer, tokens: int, rows: int) -> None:
        queries, keys, values, *_ = self._layer = layer
        self.tokens, self.rows = tokens, np.empty(rows, np.int32)
        widest = max(cache.width * cache.heads for cache in (keys, values)) * _FLOAT
        self._block_rows = _BLOCK_BYTES // (widest * _ROWS_AT_ONCE) * _ROWS_AT_ONCE
        self._columns = tokens * queries.heads // keys.heads
        self.graph = graph = Graph(_TENSORS + _TENSORS_A_BLOCK * (rows // self._block_rows + 1))
        self.queries = graph.given(F32, (queries.width, tokens, queries.heads), queries.strides)
        self.keys, self.values = self._cache(keys), self._cache(values)
        self.mask = graph.given(F16, (rows, tokens))
        self.sinks = graph.given(F32, [queries.heads])
        self._score()
        self._normalize()
        self.result = self._weigh()

    def _cache(self, operand: _Operand) -> Tensor:
        shape = operand.width * operand.heads, _ANY_LENGTH
        return self.graph.given(operand.type, shape, operand.strides[:1])

    def _score(self) -> None:
        graph, keys = self.graph, self._layer.keys
        queries = graph.scale(graph.cont(self.queries), self._layer.scale)
        queries = graph.reshape_3d(queries, keys.width, self._columns, keys.heads)
        for block, scores in self._blocks(self.keys, keys):
            graph.add_step(graph.mul_mat(block, queries), into=scores)

    def _normalize(self) -> None:
        graph, layer = self.graph, self._layer
        rows, tokens, heads = shape = len(self.rows), self.tokens, layer.queries.heads
        mask = graph.cast(self.mask, F32)
        mask.data = _scores + _FLOAT * rows * tokens * heads
        scores = graph.add_inplace(graph.given(F32, shape, at=_scores), mask)
        if not layer.has_sinks:  # which go by head, while threads share out only the tokens
            scores = graph.reshape_3d(scores, rows, tokens * heads, 1)
        weights = graph.soft_max_inplace(scores)
        add_sinks(weights, self.sinks if layer.has_sinks else None)
        graph.add_step(weights)

    def _weigh(self) -> Tensor:
        graph, layer, total = self.graph, self._layer, None
        for block, weights in self._blocks(self.values, layer.values):
            part = graph.out_prod(block, graph.transpose(weights))
            total = graph.add(total, part) if total else part
            graph.add_step(total)
        by_head = graph.reshape_3d(total, layer.values.width, self.tokens, layer.queries.heads)
        result = graph.cont(graph.permute(by_head, 0, 2, 1, 3))
        graph.add_step(result)
        return result

    def _blocks(self, cache: Tensor, operand: _Operand) -> Iterator[tuple[Tensor, Tensor]]:
        """As many rows as stay in the processor's cache, as floats, and their scores' place."""
        graph, columns = self.graph, self._columns
        strides = _FLOAT * len(self.rows), _FLOAT * len(self.rows) * columns
        for start in range(0, len(self.rows), self._block_rows):
            rows = self.rows[start : start + self._block_rows]
            block = graph.get_rows(cache, graph.given(I32, rows.shape, at=rows.ctypes.data))
            block.data = _block
            block = graph.reshape_3d(block, operand.width, operand.heads, len(rows))
            shape = len(rows), columns, operand.heads
            scores = graph.given(F32, shape, strides, at=_scores + _FLOAT * start)
            yield graph.permute(block, 0, 2, 1, 3), scores


# A graph's own memory grows with its tokens.
_products_for = cached(LRUCache(2 * TILE, lambda products: products.tokens))(_Products)
