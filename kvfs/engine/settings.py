"""What the user chooses about the model, and what the probe finds out about it."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

# The types that llama.cpp allows in a KV cache, with their ggml numbers.
CACHE_TYPES = {
    "f32": 0, "f16": 1, "bf16": 30, "q8_0": 8, "q5_1": 7, "q5_0": 6, "q4_1": 3, "q4_0": 2,
    "iq4_nl": 20,
}  # fmt: skip
LOAD_MODES = {"auto": -1, "none": 0, "mmap": 1, "mlock": 2, "mmap+mlock": 3, "dio": 4}
ALL_LAYERS = -1
DEFAULT_MAX_CONTEXT = 32768
BATCH_TOKENS = 512
# To take tokens back, a recurrent layer keeps a copy of its state for each, in every sequence.
_MOST_SNAPSHOTS, _SNAPSHOT_BYTES = 7, 2**30


@dataclass(frozen=True)
class Settings:
    model: str
    ctx_size: int | None = None
    parallel: int = 4
    threads: int | None = None
    n_gpu_layers: int | None = None  # as many as fit
    n_cpu_moe: int = 0
    override_tensor: Sequence[str] = ()  # each is PATTERN=BUFFER, or several with commas
    tensor_split: Sequence[float] | None = None
    load_mode: str = "auto"
    flash_attn: bool = True
    cache_type_k: str = "f16"
    cache_type_v: str = "f16"

    @property
    def overrides(self) -> list[tuple[str, str]]:
        """Patterns of tensors' names, each with the buffer that they go to. The first counts."""
        given = (
            one.partition("=")[::2] for some in self.override_tensor for one in some.split(",")
        )
        layers = "|".join(map(str, range(self.n_cpu_moe)))
        experts = rf"blk\.({layers})\.ffn_(up|down|gate|gate_up)_(ch)?exps", "CPU"
        return [*given, experts] if layers else [*given]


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

    def snapshots(self, parallel: int) -> int:
        if self.mode is not Mode.CHECKPOINTS:
            return 0
        return min(_SNAPSHOT_BYTES // self._snapshot_size(parallel), _MOST_SNAPSHOTS)

    def context_bytes(self, size: int, parallel: int) -> int:
        """About what a context takes, with its scratch sequence."""
        checkpoints = sequence_count(self.mode, parallel) + (self.mode is Mode.CHECKPOINTS)
        state = self.chunk_size(size) + self.checkpointed * checkpoints * self.checkpoint_size(size)
        return state + self.snapshots(parallel) * self._snapshot_size(parallel)

    def _snapshot_size(self, parallel: int) -> int:
        return max(self.checkpoint_bytes[0], 1) * (sequence_count(self.mode, parallel) + 1)
