"""What the user chooses about the model, and what the probe finds out about it."""

from dataclasses import dataclass
from enum import StrEnum

# The types that llama.cpp allows in a KV cache, with their ggml numbers.
CACHE_TYPES = {
    "f32": 0, "f16": 1, "bf16": 30, "q8_0": 8, "q5_1": 7, "q5_0": 6, "q4_1": 3, "q4_0": 2,
    "iq4_nl": 20,
}  # fmt: skip
DEFAULT_MAX_CONTEXT = 32768
BATCH_TOKENS = 512


@dataclass(frozen=True)
class Settings:
    model: str
    ctx_size: int | None = None
    parallel: int = 4
    threads: int | None = None
    n_gpu_layers: int = -1
    flash_attn: bool = True
    cache_type_k: str = "f16"
    cache_type_v: str = "f16"


class Mode(StrEnum):
    """How a model's state is saved."""

    CHUNKS = "chunks"  # all of it is per token
    CHECKPOINTS = "chunks+checkpoints"  # some of it exists only at the end of a sequence
    WHOLE = "whole-sequence"  # it cannot be cut: chunks are empty, checkpoints hold everything


def sequence_count(mode: Mode, parallel: int) -> int:
    """Idle ones are kept beside those that run. With checkpoints each costs one in memory.

    Without a unified cache each sequence owns a share of the cells, so one gets them all.
    """
    return {Mode.CHUNKS: parallel + 12, Mode.CHECKPOINTS: parallel + 2, Mode.WHOLE: 1}[mode]


@dataclass(frozen=True)
class Layout:
    """A model's mode and the sizes of its state, as fixed bytes and bytes per token."""

    mode: Mode
    chunk_bytes: tuple[int, int] = (0, 0)
    checkpoint_bytes: tuple[int, int] = (0, 0)
    window: int = 0

    @property
    def checkpointed(self) -> bool:
        return self.mode is not Mode.CHUNKS

    def chunk_size(self, tokens: int) -> int:
        return self.chunk_bytes[0] + self.chunk_bytes[1] * tokens

    def checkpoint_size(self, position: int) -> int:
        tokens = min(position, self.window) if self.mode is Mode.CHECKPOINTS else position
        return self.checkpoint_bytes[0] + self.checkpoint_bytes[1] * tokens
