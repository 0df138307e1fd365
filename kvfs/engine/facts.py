"""What a model's file says of it, and what follows from that and the user's settings. Pure."""

import os
from dataclasses import dataclass
from typing import Any

from kvfs.engine.settings import DEFAULT_MAX_CONTEXT, Settings

_CELL_ALIGNMENT = 256  # llama.cpp rounds a context up to this


@dataclass(frozen=True)
class Facts:
    architecture: str
    trained_context: int
    original_context: int | None  # before its rope was stretched
    has_long_rope: bool
    chat_template: str | None
    tool_template: str | None  # where it has another for conversations with tools
    sampling: dict[str, str]  # what its makers recommend, by the keys of options.json

    def context_size(self, settings: Settings) -> int:
        return settings.ctx_size or self._default_context

    def state_settings(self, settings: Settings) -> dict[str, Any]:
        """What shapes the state besides the weights, which include the rope settings."""
        return {
            "flash_attn": settings.flash_attn,
            "cache_type_k": settings.cache_type_k,
            "cache_type_v": settings.cache_type_v,
            "long_rope": self._uses_long_rope(self.context_size(settings)),
            "LLAMA_ATTN_ROT_DISABLE": os.environ.get("LLAMA_ATTN_ROT_DISABLE", "0"),
        }

    @property
    def _default_context(self) -> int:
        return min(self.trained_context, DEFAULT_MAX_CONTEXT)

    def _uses_long_rope(self, context_size: int) -> bool:
        """A model with two sets of rope factors takes the second if the context is long."""
        original = self.original_context
        if self.has_long_rope:
            return _cells(context_size) > (original or self.trained_context)
        # On others it changes nothing. Stored keys have what the default context would give.
        return original is not None and _cells(self._default_context) > original


def _cells(context_size: int) -> int:
    return context_size + -context_size % _CELL_ALIGNMENT
