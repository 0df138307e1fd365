"""Text to tokens and back. The vocabulary never changes, so any thread may use it."""

import ctypes
import re
import threading
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from cachetools import LRUCache

from kvfs.engine.library import llama
from kvfs.sizes import MIB
from kvfs.tokens import Tokens, as_tokens

_WHITESPACE = " \t\n\v\f\r"
_TOKEN_POINTER = ctypes.POINTER(ctypes.c_int32)


class Vocabulary:
    def __init__(self, handle: Any) -> None:
        self.handle = handle
        self.size: int = llama.llama_vocab_n_tokens(handle)
        self._bos: int = llama.llama_vocab_bos(handle)
        self._adds_bos = bool(llama.llama_vocab_get_add_bos(handle)) and self._bos >= 0
        self.bos_text = self._spelling(self._bos)
        self.eos: int = llama.llama_vocab_eos(handle)
        self.eos_text = self._spelling(self.eos)
        control = llama.LLAMA_TOKEN_ATTR_CONTROL | llama.LLAMA_TOKEN_ATTR_UNKNOWN
        self._controls = {
            token: attributes
            for token in range(self.size)
            if (attributes := llama.llama_vocab_get_attr(handle, token)) & control
        }
        self._control_ids = {text: id_ for id_ in self._controls if (text := self._spelling(id_))}
        longest_first = sorted(self._control_ids, key=len, reverse=True)
        self.control_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        count = ctypes.c_int32()
        self.suppressed = [*llama.llama_vocab_get_suppress_tokens(handle, count)[: count.value]]
        self._segments: LRUCache[str, Tokens] = LRUCache(8 * MIB, lambda ids: 8 * len(ids) + 256)
        self._lock = threading.Lock()

    def tokenize(self, text: str, restore: Callable[[str], str] = str) -> Tokens:
        """Parse control tokens, and start with one BOS if the model wants it.

        The text between control tokens goes through `restore` and is then read as plain text.
        llama.cpp tokenizes each such segment alone, so they can be remembered: one more turn
        of a long chat then costs one segment.
        """
        parts = self.control_pattern.split(text)
        controls = [self._control_ids[spelling] for spelling in parts[1::2]]
        segments = parts[::2]
        for i, token in enumerate(controls):
            if self._controls[token] & llama.LLAMA_TOKEN_ATTR_LSTRIP:
                segments[i] = segments[i].rstrip(_WHITESPACE)
            if self._controls[token] & llama.LLAMA_TOKEN_ATTR_RSTRIP:
                segments[i + 1] = segments[i + 1].lstrip(_WHITESPACE)
        between = as_tokens(controls)
        pieces = []
        for i, segment in enumerate(segments):
            pieces += [self._plain(restore(segment)), between[i : i + 1]]
        tokens = np.concatenate(pieces)
        if self._adds_bos and tokens[:1].tolist() != [self._bos]:
            return np.concatenate([as_tokens([self._bos]), tokens])
        return tokens

    def piece(self, token: int) -> bytes:
        """A token's bytes, which need not be whole characters."""
        size = 64
        while True:
            buffer = ctypes.create_string_buffer(size)
            length = llama.llama_token_to_piece(self.handle, token, buffer, size, 0, True)
            if length >= 0:
                return buffer.raw[:length]
            size = -length

    @cached_property
    def longest_piece(self) -> int:
        return max(len(self.piece(token)) for token in range(self.size))

    def text(self, tokens: Tokens) -> str:
        return b"".join(map(self.piece, tokens.tolist())).decode(errors="replace")

    def is_control(self, token: int) -> bool:
        return token in self._controls

    def ends_turn(self, token: int) -> bool:
        return bool(llama.llama_vocab_is_eog(self.handle, token))

    def _spelling(self, token: int) -> str:
        text = llama.llama_vocab_get_text(self.handle, token) if token >= 0 else b""
        return str(text, "utf-8", "replace")

    def _plain(self, text: str) -> Tokens:
        with self._lock:
            if (known := self._segments.get(text)) is not None:
                return known
        data = text.encode()
        count = -len(data) - 1
        while count < 0:  # a negative count is the room that is needed
            ids = np.empty(-count, "<i4")
            pointer = ids.ctypes.data_as(_TOKEN_POINTER)
            count = llama.llama_tokenize(
                self.handle, data, len(data), pointer, len(ids), False, False
            )
        tokens = ids[:count].copy()
        if len(data) < MIB:
            with self._lock:
                self._segments[text] = tokens
        return tokens
