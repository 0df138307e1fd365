"""Starts llama.cpp, and keeps its log off the disk, since it can quote users' text."""

import ctypes
from collections import deque
from typing import Any

import llama_cpp

# Its annotations describe ctypes poorly, so the bindings are used untyped.
llama: Any = llama_cpp.llama_cpp
VERSION = f"llama-cpp-python {llama_cpp.__version__}"

_ERROR_LEVEL = 4
_errors: deque[str] = deque(maxlen=16)


def _log(level: int, text: bytes, _: ctypes.c_void_p) -> None:
    if level == _ERROR_LEVEL:
        _errors.append(" ".join(text.decode(errors="replace").split()))


def forget_errors() -> None:
    _errors.clear()


def first_error() -> str:
    """llama.cpp logs a failure's cause first, and then what failed because of it."""
    return _errors[0] if _errors else "no reason given"


_callback = llama.llama_log_callback(_log)
llama.llama_log_set(_callback, None)
llama.llama_backend_init()
