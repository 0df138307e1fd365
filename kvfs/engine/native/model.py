"""A loaded model and the facts about it."""

import ctypes
import os
from pathlib import Path
from typing import Any

from kvfs.engine.messages import Facts
from kvfs.engine.native.library import first_error, forget_errors, has_tensor, llama
from kvfs.engine.settings import DEFAULT_MAX_CONTEXT, Settings
from kvfs.engine.weights import model_files
from kvfs.errors import CannotStart

_CELL_ALIGNMENT = 256  # llama.cpp rounds a context up to this


class Model:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.files = model_files(settings.model)
        self._open = [os.open(path, os.O_RDONLY) for path in self.files]
        self._as_opened = [os.fstat(fd) for fd in self._open]
        llama.llama_backend_init()
        params = llama.llama_model_default_params()
        params.n_gpu_layers = settings.n_gpu_layers
        forget_errors()
        self.handle = handle = llama.llama_model_load_from_file(os.fsencode(self.files[0]), params)
        if not handle:
            raise CannotStart(
                f"llama.cpp cannot load {self.files[0]} ({first_error()}): "
                "download it again, or choose another model"
            )
        self.name = Path(settings.model).stem
        self.architecture = self.metadata("general.architecture") or ""
        if (
            llama.llama_model_has_encoder(handle)
            or llama.llama_model_is_diffusion(handle)
            or self.metadata(f"{self.architecture}.attention.causal") == "false"
        ):
            raise CannotStart(
                f"{self.name} ({self.architecture}) does not read its prompt from left to right, "
                "so it has no prefixes to cache: choose a causal language model"
            )
        self.vocabulary = llama.llama_model_get_vocab(handle)
        self.vocabulary_size: int = llama.llama_vocab_n_tokens(self.vocabulary)
        trained: int = llama.llama_model_n_ctx_train(handle)
        self.context_size = settings.ctx_size or min(trained, DEFAULT_MAX_CONTEXT)
        self.window: int = llama.llama_model_n_swa(handle)
        self.on_gpu = bool(settings.n_gpu_layers and llama.llama_supports_gpu_offload())
        self.is_recurrent = bool(
            llama.llama_model_is_recurrent(handle) or llama.llama_model_is_hybrid(handle)
        )
        # The depth at which attention takes as many multiplications as the weights do.
        attention = 2 * llama.llama_model_n_layer(handle) * llama.llama_model_n_embd(handle)
        self.attention_parity: float = llama.llama_model_n_params(handle) / attention

    @property
    def facts(self) -> Facts:
        return Facts(
            self.name,
            self.architecture,
            self.context_size,
            self._chat_template,
            self._state_settings,
        )

    def ends_turn(self, token: int) -> bool:
        return bool(llama.llama_vocab_is_eog(self.vocabulary, token))

    def exit_if_changed(self) -> None:
        """The weights are mapped, so whatever was computed after a write to their file is void.

        Removing or replacing the file changes its ctime too, but leaves it whole here.
        """
        for fd, then in zip(self._open, self._as_opened, strict=True):
            now = os.fstat(fd)
            written = (now.st_mtime_ns, now.st_size) != (then.st_mtime_ns, then.st_size)
            if written or (now.st_ctime_ns != then.st_ctime_ns and now.st_nlink):
                os._exit(0)

    @property
    def _chat_template(self) -> str | None:
        """A model with several templates has one for tools, which serves plain chat too."""
        for name in b"tool_use", None:
            if source := llama.llama_model_chat_template(self.handle, name):
                return str(source, "utf-8")
        return None

    def metadata(self, key: str) -> str | None:
        value = ctypes.create_string_buffer(256)
        found = llama.llama_model_meta_val_str(self.handle, key.encode(), value, len(value)) >= 0
        return value.value.decode(errors="replace") if found else None

    @property
    def _state_settings(self) -> dict[str, Any]:
        """The weights include the rope settings."""
        return {
            "flash_attn": self.settings.flash_attn,
            "cache_type_k": self.settings.cache_type_k,
            "cache_type_v": self.settings.cache_type_v,
            "long_rope": self._uses_long_rope,
            "LLAMA_ATTN_ROT_DISABLE": os.environ.get("LLAMA_ATTN_ROT_DISABLE", "0"),
        }

    @property
    def _uses_long_rope(self) -> bool:
        """A model with two sets of rope factors takes the second if the context is long."""
        original = self.metadata(f"{self.architecture}.rope.scaling.original_context_length")
        trained: int = llama.llama_model_n_ctx_train(self.handle)
        if any(has_tensor(path, "rope_factors_long.weight") for path in self.files):
            return _cells(self.context_size) > int(original or trained)
        # On others it changes nothing. Stored keys have what the default context would give.
        return original is not None and _cells(min(trained, DEFAULT_MAX_CONTEXT)) > int(original)


def _cells(context_size: int) -> int:
    return context_size + -context_size % _CELL_ALIGNMENT
