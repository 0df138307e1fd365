"""Attention as products, against ggml's flash attention on the same random tensors."""

import ctypes
from contextlib import ExitStack, closing
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cold import TOLERANCE
from harness import model_path
from kvfs.engine.messages import NotANumber, Span
from kvfs.engine.native import products
from kvfs.engine.native.context import Context
from kvfs.engine.native.ggml import function
from kvfs.engine.native.graph import F16, F32, I32, Graph, Tensor, row_bytes
from kvfs.engine.native.library import llama
from kvfs.engine.native.model import Model
from kvfs.engine.native.products import attend, can_attend
from kvfs.engine.native.timing import measure
from kvfs.engine.settings import CACHE_TYPES, Mode, Settings
from kvfs.errors import Failed
from tests.support import text

T, P, N, REAL = ctypes.POINTER(Tensor), ctypes.c_void_p, ctypes.c_int64, ctypes.c_float
flash = function("ggml_flash_attn_ext_rows", T, P, T, T, T, T, T, REAL, REAL, REAL)
add_sinks = function("ggml_flash_attn_ext_add_sinks", None, T, T)
quantize = function("ggml_quantize_chunk", ctypes.c_size_t, ctypes.c_int, P, P, N, N, N, P)
CELLS = 1500
TEXTS = [[*text(450, seed).encode()] for seed in (0, 1)]


class Node:
    """Each slice reads its own scattered rows. Those that none reads are no numbers."""

    def __init__(
        self, lengths, tokens=4, shared=2, heads=2, widths=(64, 64), kind="f16", sinks=False, **odd
    ):
        self.graph, self.kept, rng = Graph(64), [], np.random.default_rng([*lengths, tokens])
        slices, longest = len(lengths), max(*lengths, 1100)
        lists = np.full((slices, longest), -1, np.int32)
        mask = np.full((slices, 1, tokens, longest), -np.inf, np.float16)
        for number, length in enumerate(lengths):
            lists[number, :length] = rng.choice(np.arange(1, max(CELLS, 2 * length)), length, False)
            seen = rng.random((tokens, length)) < 0.8
            seen[:, -1] = True
            mask[number, 0, :, :length][seen] = rng.standard_normal(seen.sum())
        queries = rng.standard_normal((slices, tokens, heads * shared, widths[0]), np.float32)
        caches = (self.cache(rng, lists, heads, width, CACHE_TYPES[kind]) for width in widths)
        inputs = [self.tensor(F32, queries), *caches]
        inputs = [self.graph.permute(tensor, 0, 2, 1, 3) for tensor in inputs]
        inputs += self.tensor(F16, mask), self.tensor(I32, lists)
        parameters = 0.2, odd.get("bias", 0), odd.get("cap", 0)
        self.node = flash(self.graph.arena, *inputs, *parameters).contents
        if sinks:
            add_sinks(self.node, self.tensor(F32, 3 + rng.random(heads * shared, np.float32)))
        self.result = np.zeros(self.node.shape[:][::-1], np.float32)
        self.node.data = self.result.ctypes.data
        self.graph.add_step(self.node)

    def tensor(self, kind, array, shape=None):
        self.kept.append(array)
        *shape, last = (*(shape or array.shape[::-1]), 1, 1, 1)[:4]
        tensor = self.graph.given(kind, shape, at=array.ctypes.data)
        tensor.shape[3] = last
        return tensor

    def cache(self, rng, lists, heads, width, kind):
        values = rng.standard_normal((cells := lists.max() + 1, heads * width), np.float32)
        stored = np.empty((cells, row_bytes(kind, heads * width)), np.uint8)
        quantize(kind, values.ctypes.data, stored.ctypes.data, 0, cells, heads * width, None)
        stored[np.setdiff1d(np.arange(cells), lists)] = 255
        return self.tensor(kind, stored, (width, heads, cells))

    def error(self, threads=1):
        self.graph.compute(threads)
        expected, self.result[:] = self.result.copy(), np.nan
        assert can_attend(self.node)
        attend(self.node, threads)
        return np.abs(self.result - expected).max()


@settings(max_examples=60)
@given(
    lengths=st.lists(st.integers(1, 1400), min_size=1, max_size=3),
    tokens=st.integers(1, 63),
    shared=st.integers(1, 4),
    heads=st.integers(1, 3),
    widths=st.sampled_from([(64, 64), (96, 32), (128, 128)]),
    kind=st.sampled_from(sorted(CACHE_TYPES.keys() - {"f32"})),
    sinks=st.booleans(),
)
def test_the_result_is_flash_attentions(**shape):
    # Flash attention rounds the queries to the keys' precision, and products do not.
    assert Node(**shape).error() < (0.003 if shape["kind"] == "f16" else 0.05)


def test_a_long_wide_cache_is_read_in_blocks_and_by_a_few_tokens_at_a_time():
    node = Node([9000], tokens=60, shared=4, heads=8, widths=(32, 32), sinks=True)
    assert products._most_tokens(node.node, 9000) < 60
    assert products._BLOCK_BYTES < 9000 * 8 * 32 * 4
    assert node.error(threads=2) < 0.003


@pytest.mark.parametrize("odd", [{"bias": 8}, {"cap": 50}])
def test_what_products_do_not_know_is_left_to_ggml(odd):
    node = Node([1000], **odd)
    assert not can_attend(node.node)


@pytest.fixture
def context():
    """Makes one that uses products wherever it can, with two sequences of 400 tokens in it."""
    if llama.llama_supports_gpu_offload():
        pytest.skip("products are for the processor")

    def make(name, mode):
        model = Model(Settings(str(model_path(name)), threads=1, n_gpu_layers=0))
        made = stack.enter_context(closing(Context(model, mode, 2048, 2)))
        made.attention.fewest_tokens = 1
        for sequence, tokens in enumerate(TEXTS):
            made.decode([Span(sequence, 0, tokens[:400], 0)])
        return made

    with ExitStack() as stack:
        yield make


def next_span(sequence, count, rows=1):
    return Span(sequence, 400, TEXTS[sequence][400 : 400 + count], rows)


def is_cold(oracle, logits, sequence, count):
    return np.abs(logits - oracle.logits(TEXTS[sequence][: 400 + count])).max() < TOLERANCE


@pytest.mark.parametrize("counts", [(20, 20), (10, 30)])
@pytest.mark.parametrize(
    ("name", "mode"), [("tiny-dense", Mode.CHUNKS), ("tiny-hybrid", Mode.CHECKPOINTS)]
)
def test_each_sequence_of_a_batch_reads_its_own_rows(context, cold, name, mode, counts):
    """llama.cpp cuts a hybrid's unequal spans into several batches."""
    rows = context(name, mode).decode([*map(next_span, (0, 1), counts)])
    assert all(is_cold(cold(name), rows[n], n, counts[n]) for n in (0, 1))


@pytest.mark.parametrize("counts", [(20, 20), (10, 30)])
def test_damaged_state_does_not_reach_another_sequence(context, cold, counts):
    dense = context("tiny-dense", Mode.CHUNKS)
    state = dense.save_chunk(0, 0, 400)
    state[-30_000:-10_000] = b"\xff" * 20_000
    dense.drop(0)
    dense.load_chunk(0, state, 0, 400)
    (logits,) = dense.decode([next_span(0, counts[0], rows=0), next_span(1, counts[1])])
    assert is_cold(cold("tiny-dense"), logits, 1, counts[1])
    with pytest.raises(NotANumber):
        dense.decode([Span(0, 400 + counts[0], [65] * 8, 1)])


def test_a_failure_fails_the_decode_and_leaves_llama_cpps_graph_whole(context, cold):
    dense = context("tiny-dense", Mode.CHUNKS)
    with (
        patch("kvfs.engine.native.attention.attend", side_effect=MemoryError),
        pytest.raises(Failed, match="MemoryError"),
    ):
        dense.decode([next_span(0, 8)])
    for fewest in 64, 1:
        dense.attention.fewest_tokens = fewest
        dense.take_back(0, 400)
        assert is_cold(cold("tiny-dense"), *dense.decode([next_span(0, 8)]), 0, 8)


def test_the_first_load_times_products_for_one_token_at_depth(context):
    dense = context("tiny-dense", Mode.CHUNKS)
    dense.clear()
    tokens = []

    def counted(node, threads):
        tokens.append(node.shape[2])
        attend(node, threads)

    with patch("kvfs.engine.native.attention.attend", counted):
        measure(dense, 2048, 256)
    assert 1 in tokens
    assert dense.attention.repeated_rows == 0
