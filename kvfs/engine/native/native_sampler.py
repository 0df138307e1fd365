"""One of llama.cpp's samplers, applied to numpy arrays."""

import ctypes
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvfs.engine.native.context import Logits
from kvfs.engine.native.library import llama

_CANDIDATE = np.dtype([("id", "i4"), ("logit", "f4"), ("p", "f4")])


class NativeSampler:
    def __init__(self, handle: Any) -> None:
        self._handle = handle
        weakref.finalize(self, llama.llama_sampler_free, handle).atexit = False

    def apply(self, ids: NDArray[Any], logits: Logits) -> tuple[NDArray[Any], int]:
        """The candidates afterwards, and the index of the one selected."""
        candidates = np.zeros(len(ids), _CANDIDATE)
        candidates["id"], candidates["logit"] = ids, logits
        data = ctypes.cast(candidates.ctypes.data, llama.llama_token_data_p)
        array = llama.llama_token_data_array(data, len(ids), -1, False)
        llama.llama_sampler_apply(self._handle, ctypes.byref(array))
        return candidates, array.selected

    def reseed(self, seed: int) -> None:
        """Of a chain that ends in a random draw."""
        last = llama.llama_sampler_chain_n(self._handle) - 1
        llama.llama_sampler_free(llama.llama_sampler_chain_remove(self._handle, last))
        llama.llama_sampler_chain_add(self._handle, llama.llama_sampler_init_dist(seed))

    def accept(self, token: int) -> None:
        llama.llama_sampler_accept(self._handle, token)
