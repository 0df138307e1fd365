"""A model's vocabulary without its weights: cutting text into tokens, and trying grammars."""

import ctypes
import os
from typing import Any

from kvfs.engine.messages import Lexicon, Sampling
from kvfs.engine.native.library import first_error, llama
from kvfs.errors import Failed

# Some pre-tokenizers use std::regex, which recurses for each character of a run.
STACK_BYTES = 2**30


class Reader:
    _vocabulary: Any

    def load(self, path: str) -> None:
        params = llama.llama_model_default_params()
        params.vocab_only = True
        params.devices = ctypes.cast(_NO_DEVICES, ctypes.c_void_p)
        if not (model := llama.llama_model_load_from_file(os.fsencode(path), params)):
            raise Failed(f"llama.cpp cannot read the vocabulary of {path} ({first_error()})")
        self._vocabulary = llama.llama_model_get_vocab(model)

    def lexicon(self) -> Lexicon:
        vocabulary = self._vocabulary
        tokens = range(llama.llama_vocab_n_tokens(vocabulary))
        control = llama.LLAMA_TOKEN_ATTR_CONTROL | llama.LLAMA_TOKEN_ATTR_UNKNOWN
        attributes = [llama.llama_vocab_get_attr(vocabulary, token) for token in tokens]
        controls = {token: self._spelling(token) for token in tokens if attributes[token] & control}
        bos = llama.llama_vocab_bos(vocabulary)
        return Lexicon(
            pieces=self._pieces(tokens),
            controls=controls,
            strips_left={t for t in controls if attributes[t] & llama.LLAMA_TOKEN_ATTR_LSTRIP},
            strips_right={t for t in controls if attributes[t] & llama.LLAMA_TOKEN_ATTR_RSTRIP},
            turn_ends={token for token in tokens if llama.llama_vocab_is_eog(vocabulary, token)},
            first=bos if llama.llama_vocab_get_add_bos(vocabulary) and bos >= 0 else None,
            bos_text=self._spelling(bos),
            eos_text=self._spelling(llama.llama_vocab_eos(vocabulary)),
        )

    def tokenize(self, texts: list[str]) -> list[bytes]:
        """Each as plain text, to packed ids."""
        return [self._tokenize(text.encode()) for text in texts]

    def check(self, sampling: Sampling) -> None:
        """Raises if its grammar or schema cannot be used."""
        from kvfs.engine.native.constraints import constraint_for

        constraint_for(self._vocabulary, sampling)

    def _tokenize(self, data: bytes) -> bytes:
        count = -len(data) - 1
        while count < 0:  # a negative count is the room that is needed
            ids = (ctypes.c_int32 * -count)()
            count = llama.llama_tokenize(
                self._vocabulary, data, len(data), ids, len(ids), False, False
            )
        return memoryview(ids)[:count].tobytes()

    def _pieces(self, tokens: range) -> list[bytes]:
        pieces, buffer = [], ctypes.create_string_buffer(256)
        for token in tokens:
            while (
                size := llama.llama_token_to_piece(
                    self._vocabulary, token, buffer, len(buffer), 0, True
                )
            ) < 0:
                buffer = ctypes.create_string_buffer(-size)
            pieces.append(ctypes.string_at(buffer, size))
        return pieces

    def _spelling(self, token: int) -> str:
        text = llama.llama_vocab_get_text(self._vocabulary, token) if token >= 0 else b""
        return str(text, "utf-8", "replace")


_NO_DEVICES = (ctypes.c_void_p * 1)()  # or each process would take memory on the GPU
