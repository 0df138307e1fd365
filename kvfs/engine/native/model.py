"""A loaded model."""

import os
from pathlib import Path

from kvfs.engine.native.library import llama
from kvfs.engine.native.loading import load_weights, metadata
from kvfs.engine.settings import Settings
from kvfs.engine.weights import model_files
from kvfs.errors import CannotStart


class Model:
    def __init__(self, settings: Settings) -> None:
        """The settings name the context's size and the GPU's layers."""
        self.settings = settings
        self.files = model_files(settings.model)
        self._open = [os.open(path, os.O_RDONLY) for path in self.files]
        self._as_opened = [os.fstat(fd) for fd in self._open]
        self.handle = handle = load_weights(self.files[0], settings)
        self.architecture = metadata(handle, "general.architecture") or ""
        if (
            llama.llama_model_has_encoder(handle)
            or llama.llama_model_is_diffusion(handle)
            or metadata(handle, f"{self.architecture}.attention.causal") == "false"
        ):
            raise CannotStart(
                f"{Path(settings.model).stem} ({self.architecture}) does not read its prompt from "
                "left to right, so it has no prefixes to cache: choose a causal language model"
            )
        self.vocabulary = llama.llama_model_get_vocab(handle)
        self.vocabulary_size: int = llama.llama_vocab_n_tokens(self.vocabulary)
        self.window: int = llama.llama_model_n_swa(handle)
        self.is_recurrent = bool(
            llama.llama_model_is_recurrent(handle) or llama.llama_model_is_hybrid(handle)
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
