"""A model's vocabulary without its weights: cutting text into tokens, and trying grammars."""

import ctypes
from pathlib import Path

from kvfs.engine.facts import Facts
from kvfs.engine.messages import Lexicon, Sampling
from kvfs.engine.native.ggml import tensor_sizes
from kvfs.engine.native.library import llama
from kvfs.engine.native.loading import is_control, load_vocabulary, metadata, pieces_of

# Some pre-tokenizers use std::regex, which recurses for each character of a run.
STACK_BYTES = 2**30
_SAMPLING = {"temperature": "temp", "repeat_penalty": "penalty_repeat"}
_SAMPLING |= {key: key for key in ("top_k", "top_p", "min_p")}


class Reader:
    def load(self, files: list[Path]) -> None:
        self._files, self._model = files, load_vocabulary(files[0])
        self._vocabulary = llama.llama_model_get_vocab(self._model)

    def facts(self) -> Facts:
        model = self._model
        architecture = metadata(model, "general.architecture") or ""
        trained = metadata(model, f"{architecture}.context_length")
        original = metadata(model, f"{architecture}.rope.scaling.original_context_length")
        templates = (llama.llama_model_chat_template(model, name) for name in (None, b"tool_use"))
        chat, tools = (str(source, "utf-8") if source else None for source in templates)
        advice = {ours: metadata(model, f"general.sampling.{k}") for ours, k in _SAMPLING.items()}
        return Facts(
            architecture,
            int(trained or 0),
            None if original is None else int(original),
            "rope_factors_long.weight" in tensor_sizes(self._files),
            chat,
            tools,
            {key: value for key, value in advice.items() if value is not None},
        )

    def lexicon(self) -> Lexicon:
        vocabulary = self._vocabulary
        tokens = range(llama.llama_vocab_n_tokens(vocabulary))
        attributes = [llama.llama_vocab_get_attr(vocabulary, token) for token in tokens]
        controls = {
            token: self._spelling(token) for token in tokens if is_control(vocabulary, token)
        }
        defined = (t for t in tokens if attributes[t] & llama.LLAMA_TOKEN_ATTR_USER_DEFINED)
        bos = llama.llama_vocab_bos(vocabulary)
        return Lexicon(
            pieces=pieces_of(vocabulary),
            controls=controls,
            user_defined=[*map(self._spelling, defined)],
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

    def _spelling(self, token: int) -> str:
        text = llama.llama_vocab_get_text(self._vocabulary, token) if token >= 0 else b""
        return str(text, "utf-8", "replace")
