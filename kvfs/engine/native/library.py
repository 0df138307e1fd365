"""Starts llama.cpp. Its complaints go to standard error, which in the background is nowhere,
since they can quote users' text."""

import ctypes
import os
from collections import deque
from contextlib import suppress
from typing import Any

from llama_cpp import llama_cpp

# Its annotations describe ctypes poorly, so the bindings are used untyped.
llama: Any = llama_cpp

_WARNING, _ERROR = 3, 4
_errors: deque[str] = deque(maxlen=16)


def _log(level: int, text: bytes, _: ctypes.c_void_p) -> None:
    if level in (_WARNING, _ERROR) and (line := " ".join(text.decode(errors="replace").split())):
        with suppress(OSError):  # one write, so that two children's lines do not mix
            os.write(2, f"llama.cpp: {line}\n".encode())
        if level == _ERROR:
            _errors.append(line)


def forget_errors() -> None:
    _errors.clear()


def first_error() -> str:
    """llama.cpp logs a failure's cause first, and then what failed because of it."""
    return _errors[0] if _errors else "no reason given"


_callback = llama.llama_log_callback(_log)
llama.llama_log_set(_callback, None)
