"""ggml's devices and its reader of GGUF files. The bindings leave them out, but link them."""

import ctypes
import os
from collections.abc import Iterable
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from kvfs.engine.native.library import llama

_DEDICATED_GPU = 1


class _ReadOptions(ctypes.Structure):
    _fields_ = (("no_alloc", c_bool), ("context", c_void_p))


def function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *arguments)((name, llama._lib))


_open = function("gguf_init_from_file", c_void_p, c_char_p, _ReadOptions)
_close = function("gguf_free", None, c_void_p)
_tensor_count = function("gguf_get_n_tensors", c_int64, c_void_p)
_tensor_name = function("gguf_get_tensor_name", c_char_p, c_void_p, c_int64)
_tensor_size = function("gguf_get_tensor_size", c_size_t, c_void_p, c_int64)
_device_count = function("ggml_backend_dev_count", c_size_t)
_device = function("ggml_backend_dev_get", c_void_p, c_size_t)
_device_kind = function("ggml_backend_dev_type", c_int, c_void_p)
_device_description = function("ggml_backend_dev_description", c_char_p, c_void_p)
_device_memory = function("ggml_backend_dev_memory", None, c_void_p, c_void_p, c_void_p)
_device_buffer = function("ggml_backend_dev_buffer_type", c_void_p, c_void_p)
_buffer_name = function("ggml_backend_buft_name", c_char_p, c_void_p)


def tensor_sizes(files: Iterable[Path]) -> dict[str, int]:
    """By name. A file that cannot be read has none, and loading it will say why."""
    sizes = {}
    for path in files:
        if file := _open(os.fsencode(path), _ReadOptions(True, None)):
            for number in range(_tensor_count(file)):
                sizes[os.fsdecode(_tensor_name(file, number))] = _tensor_size(file, number)
            _close(file)
    return sizes


def free_gpu_bytes() -> list[int]:
    """Of each GPU that has memory of its own and says how much."""
    found, free, total = [], c_size_t(), c_size_t()
    for device in map(_device, range(_device_count())):
        if _device_kind(device) == _DEDICATED_GPU:
            _device_memory(device, ctypes.byref(free), ctypes.byref(total))
            found += [free.value] if total.value else []
    return found


def device_names() -> list[str]:
    """The processor's among them."""
    return [os.fsdecode(_device_description(_device(n))) for n in range(_device_count())]


def buffer_types() -> dict[str, int]:
    """Where tensors can be put, by name."""
    buffers = filter(None, (_device_buffer(_device(n)) for n in range(_device_count())))
    return {_buffer_name(buffer).decode(): buffer for buffer in buffers}
