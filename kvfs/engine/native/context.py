"""One llama.cpp context: decoding, and moving sequences' state in and out by chunk.

llama.cpp saves and loads whole sequences only. A chunk is a range of cells copied to a scratch
sequence, which shares the cells and moves no data.
"""

import ctypes
import errno
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvfs.engine.cores import Pace, usable_cores
from kvfs.engine.costs import Costs
from kvfs.engine.messages import TILE, NoRoom, NotANumber, Span
from kvfs.engine.native.attention import Attention
from kvfs.engine.native.batch import Batch
from kvfs.engine.native.library import first_error, forget_errors, llama
from kvfs.engine.native.model import Model
from kvfs.engine.settings import BATCH_TOKENS, CACHE_TYPES, Mode, sequence_count
from kvfs.errors import CannotStart, Failed
from kvfs.tokens import Tokens

Logits = NDArray[np.float32]

_FULL, _PARTIAL = 0, 1  # the partial state is what exists only at the end of a sequence
_STATE_HEADER = 8
_NO_CELLS = 1


class Context:
    def __init__(
        self, model: Model, mode: Mode, size: int, parallel: int, snapshots: int = 0
    ) -> None:
        self.costs: Costs | None = None
        self.mode = mode
        self._model = model
        settings, whole = model.settings, mode is Mode.WHOLE
        self.sequences = self._scratch = sequence_count(mode, parallel)
        params = llama.llama_context_default_params()
        params.n_ctx = size
        # More than one micro-batch in a decode corrupts a fragmented sliding-window cache.
        params.n_batch = params.n_ubatch = BATCH_TOKENS
        params.n_seq_max = self.sequences + (not whole)
        params.n_outputs_max = max(params.n_seq_max, TILE)
        params.n_rs_seq = snapshots * model.is_recurrent
        params.kv_unified = not whole
        params.swa_full = False
        params.n_threads = params.n_threads_batch = settings.threads or usable_cores()
        self._pace = Pace(params.n_threads)
        params.flash_attn_type = int(settings.flash_attn)
        params.type_k = CACHE_TYPES[settings.cache_type_k]
        params.type_v = CACHE_TYPES[settings.cache_type_v]
        self.attention = Attention()
        if self.can_take_attention:
            params.cb_eval = ctypes.cast(self.attention.callback, type(params.cb_eval))
        forget_errors()
        self._handle = llama.llama_init_from_model(model.handle, params)
        if not self._handle:
            raise CannotStart(
                f"llama.cpp cannot make a context ({first_error()}): "
                "try a smaller --ctx-size, or the default cache types"
            )
        self._memory = llama.llama_get_memory(self._handle)
        self._batch = Batch()
        self._blank = memoryview(b"") if whole else self._get(self._scratch, _PARTIAL)
        # How many of its last decode's tokens a sequence can take back.
        self.most_back: int = 0 if whole else TILE - 1
        if model.is_recurrent:
            self.most_back = llama.llama_n_rs_seq(self._handle)

    @property
    def can_take_attention(self) -> bool:
        return self._model.settings.flash_attn and not llama.llama_supports_gpu_offload()

    def adopt(self, costs: Costs) -> None:
        self.costs, self.attention.fewest_tokens = costs, costs.fewest_for_products

    def decode(self, spans: Sequence[Span]) -> list[Logits]:
        """Returns the logits that were asked for, which last until the next decode.

        After `Failed` the context holds rubbish until it is cleared.
        """
        sequence, start, tokens, _ = spans[0]
        if self.costs and len(spans) == 1 and (count := self.costs.padding(len(tokens), start)):
            end = start + len(tokens)
            with suppress(NoRoom):
                rows = self._decode([*spans, Span(sequence, end, [0] * count, 0)])
                self.take_back(sequence, end)
                return rows
        return self._decode(spans)

    def take_back(self, sequence: int, length: int) -> None:
        """Before its last decode, a window's or a recurrent layer's state needs a checkpoint."""
        if not llama.llama_memory_seq_rm(self._memory, sequence, length, -1):
            raise Failed("llama.cpp cannot shorten a sequence")

    @contextmanager
    def trying(self, sequence: int, length: int) -> Iterator[None]:
        """Undoes one decode of less than a tile, on any kind of model."""
        saved = None if self.most_back == TILE - 1 else self.save_checkpoint(sequence)
        yield
        if saved is None:
            self.take_back(sequence, length)
        else:
            self.fork(sequence, sequence, length)
            self.load_checkpoint(sequence, saved)

    def fork(self, source: int, target: int, length: int) -> None:
        """Make `target` the first `length` tokens of `source`, which may be itself.

        On a model with checkpoints, one must be loaded before the next decode.
        """
        if source != target or length == 0 or self.mode is Mode.WHOLE:
            self.drop(target)
        if length == 0 or self.mode is Mode.WHOLE:
            return
        if source != target:
            llama.llama_memory_seq_cp(self._memory, source, target, 0, length)
        else:
            self._detach_recurrent_state(target)
            self.take_back(target, length)

    def drop(self, sequence: int) -> None:
        llama.llama_memory_seq_rm(self._memory, sequence, -1, -1)

    def clear(self) -> None:
        llama.llama_memory_clear(self._memory, True)

    def length(self, sequence: int) -> int:
        return int(llama.llama_memory_seq_pos_max(self._memory, sequence)) + 1

    def save_chunk(self, sequence: int, start: int, end: int) -> memoryview:
        """The per-token state of a decoded range."""
        if self.mode is Mode.WHOLE:
            return memoryview(b"")
        with self._scratching() as scratch:
            llama.llama_memory_seq_cp(self._memory, sequence, scratch, start, end)
            self._detach_recurrent_state(scratch)
            state = self._get(scratch, _FULL)
            if self.mode is Mode.CHUNKS:
                return state
            partial = llama.llama_state_seq_get_size_ext(self._handle, scratch, _PARTIAL)
        # The full state ends with the partial one. Put an empty sequence's in its place.
        cut, blank = len(state) - partial + _STATE_HEADER, self._blank[_STATE_HEADER:]
        state[cut : cut + len(blank)] = blank
        return state[: cut + len(blank)]

    def load_chunk(self, sequence: int, state: memoryview, start: int, end: int) -> None:
        """Append a chunk, or part of one. It needs free cells for the whole chunk either way."""
        if self.mode is not Mode.WHOLE:
            with self._scratching() as scratch:
                self._set(scratch, state, _FULL)
                llama.llama_memory_seq_cp(self._memory, scratch, sequence, start, end)

    def save_checkpoint(self, sequence: int) -> memoryview:
        return self._get(sequence, _FULL if self.mode is Mode.WHOLE else _PARTIAL)

    def load_checkpoint(self, sequence: int, state: memoryview) -> None:
        """Comes after the chunks, since loading one of those disturbs this state."""
        self._set(sequence, state, _FULL if self.mode is Mode.WHOLE else _PARTIAL)

    def save_file(self, sequence: int, tokens: Tokens, path: str) -> None:
        """Write a sequence file, as `llama_state_seq_load_file` reads it."""
        ids = (ctypes.c_int32 * len(tokens)).from_buffer_copy(tokens.tobytes())
        if not llama.llama_state_seq_save_file(
            self._handle, os.fsencode(path), sequence, ids, len(ids)
        ):
            raise OSError(errno.EIO, "cannot write the state to the cache directory")

    def close(self) -> None:
        self._batch.close()
        llama.llama_free(self._handle)

    def _decode(self, spans: Sequence[Span]) -> list[Logits]:
        rows = self._batch.fill(spans)
        count = sum(len(span.tokens) for span in spans)
        seconds = self.costs.seconds(count, spans[0].start) if self.costs else 0
        with self._pace.step(seconds) as threads, self.attention.decoding(spans, threads):
            llama.llama_set_n_threads(self._handle, threads, threads)
            result = llama.llama_decode(self._handle, self._batch.handle)
        self._model.exit_if_changed()
        if result == _NO_CELLS:
            raise NoRoom
        if result != 0:
            raise Failed(f"llama.cpp failed to decode (code {result})")
        return [*map(self._logits, rows)]

    def _logits(self, row: int) -> Logits:
        address = ctypes.addressof(llama.llama_get_logits_ith(self._handle, row).contents)
        memory = (ctypes.c_float * self._model.vocabulary_size).from_address(address)
        logits = np.frombuffer(memoryview(memory), np.float32)
        if not np.isfinite(logits.max()):
            raise NotANumber("the model's output is not a number")
        return logits

    def _detach_recurrent_state(self, sequence: int) -> None:
        if self.mode is Mode.CHECKPOINTS:
            self._set(sequence, self._blank, _PARTIAL)

    @contextmanager
    def _scratching(self) -> Iterator[int]:
        try:
            yield self._scratch
        finally:
            self.drop(self._scratch)

    def _get(self, sequence: int, flags: int) -> memoryview:
        size = llama.llama_state_seq_get_size_ext(self._handle, sequence, flags)
        state = np.empty(size, np.uint8).data
        saved = llama.llama_state_seq_get_data_ext(
            self._handle, _pointer(state), size, sequence, flags
        )
        if saved != size:
            raise Failed("llama.cpp cannot save a sequence")
        return state

    def _set(self, sequence: int, state: memoryview, flags: int) -> None:
        if not state or not llama.llama_state_seq_set_data_ext(
            self._handle, _pointer(state), len(state), sequence, flags
        ):
            raise NoRoom


def _pointer(state: memoryview) -> Any:
    return ctypes.byref(ctypes.c_uint8.from_buffer(state))
