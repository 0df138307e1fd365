"""Opening a model's file, with or without its weights, and reading what it says."""

import ctypes
import os
from pathlib import Path
from typing import Any

from kvfs.engine.native.ggml import buffer_types
from kvfs.engine.native.library import first_error, forget_errors, llama
from kvfs.engine.settings import LOAD_MODES, Settings
from kvfs.errors import CannotStart

_kept: list[Any] = []  # llama.cpp points into these for as long as a model lasts


class _Override(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer", ctypes.c_void_p))


def load_weights(path: Path, settings: Settings) -> Any:
    llama.llama_backend_init()
    params, buffers = llama.llama_model_default_params(), buffer_types()
    params.n_gpu_layers, params.load_mode = settings.n_gpu_layers, LOAD_MODES[settings.load_mode]
    if unknown := [buffer for _, buffer in settings.overrides if buffer not in buffers]:
        raise CannotStart(
            f"--override-tensor: there is no buffer {unknown[0]}: choose from {', '.join(buffers)}"
        )
    if overrides := [(pattern.encode(), buffers[to]) for pattern, to in settings.overrides]:
        params.tensor_buft_overrides = ctypes.addressof(_array(_Override, overrides))
    if shares := settings.tensor_split:
        params.tensor_split = _array(ctypes.c_float, [*shares, *[0] * llama.llama_max_devices()])
    return _load(path, params)


def load_vocabulary(path: Path) -> Any:
    params = llama.llama_model_default_params()
    params.vocab_only = True
    # No devices, or each process would take memory on the GPU.
    params.devices = ctypes.addressof(_array(ctypes.c_void_p, []))
    return _load(path, params)


def metadata(model: Any, key: str) -> str | None:
    value = ctypes.create_string_buffer(256)
    found = llama.llama_model_meta_val_str(model, key.encode(), value, len(value)) >= 0
    return value.value.decode(errors="replace") if found else None


def is_control(vocabulary: Any, token: int) -> bool:
    control = llama.LLAMA_TOKEN_ATTR_CONTROL | llama.LLAMA_TOKEN_ATTR_UNKNOWN
    return bool(llama.llama_vocab_get_attr(vocabulary, token) & control)


def pieces_of(vocabulary: Any) -> list[bytes]:
    pieces, buffer = [], ctypes.create_string_buffer(256)
    for token in range(llama.llama_vocab_n_tokens(vocabulary)):
        while (
            size := llama.llama_token_to_piece(vocabulary, token, buffer, len(buffer), 0, True)
        ) < 0:
            buffer = ctypes.create_string_buffer(-size)
        pieces.append(ctypes.string_at(buffer, size))
    return pieces


def _array(kind: Any, items: list[Any]) -> Any:
    """With a zero at its end."""
    _kept.append((kind * (len(items) + 1))(*items))
    return _kept[-1]


def _load(path: Path, params: Any) -> Any:
    forget_errors()
    if model := llama.llama_model_load_from_file(os.fsencode(path), params):
        return model
    raise CannotStart(
        f"llama.cpp cannot load {path} ({first_error()}): "
        "download it again, or choose another model"
    )
