"""A request to the runner, and the account of how it went."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from kvfs.bell import Bell
from kvfs.runner.checkpoints import MARGIN
from kvfs.runner.claim import Claim
from kvfs.runner.generation import Generation
from kvfs.store.keys import Chain, Key


class Cause(StrEnum):
    """Why reuse stopped, besides the losses that the store knows of."""

    DIFFERENT_TEXT = "different text"
    MISSING_CHECKPOINT = "missing checkpoint"


@dataclass(frozen=True)
class Miss:
    token: int
    text: str
    cause: str


@dataclass
class Report:
    reused_tokens: int = 0
    computed_tokens: int = 0
    generated_tokens: int = 0
    waited_steps: int = 0
    seconds: float = 0.0
    decode_seconds: float = 0.0
    finish_reason: str | None = None
    miss: Miss | None = None

    def after(self, prefill: "Report") -> None:
        """Count a prefill that was done for this job's sake as part of it."""
        self.reused_tokens = max(self.reused_tokens - prefill.computed_tokens, 0)
        self.computed_tokens += prefill.computed_tokens
        self.seconds += prefill.seconds
        self.decode_seconds += prefill.decode_seconds
        self.miss = prefill.miss or self.miss


@dataclass
class RunnerCounts:
    computed_tokens: int = 0
    reused_tokens: int = 0
    generated_tokens: int = 0
    restored_tokens: int = 0
    engine_steps: int = 0
    decode_seconds: float = 0.0
    restore_seconds: float = 0.0


@dataclass(eq=False)
class Job:
    chain: Chain
    # Keeps the state of the tokens. Without a claim nothing is stored.
    claim: Claim | None = None
    # Whether failing to store fails the job.
    strict: bool = False
    # How far before the end the final checkpoint stands, and where others are wanted.
    margin: int = MARGIN
    marks: Sequence[int] = ()
    # What to do with the state once it is in the context.
    generation: Generation | None = None
    state_file: str | None = None
    # Whether a long prefill should wait for a quiet moment.
    patient: bool = False

    report: Report = field(default_factory=Report, init=False)
    required: dict[Key, int] = field(default_factory=dict, init=False)  # blobs and their sizes
    position: int = field(default=0, init=False)
    cancelled: bool = field(default=False, init=False)
    met_damage: bool = field(default=False, init=False)
    storage_error: Exception | None = field(default=None, init=False)
    progressed: Bell = field(default_factory=Bell, kw_only=True)

    @property
    def final(self) -> int:
        """The position of the final checkpoint, or 0 if the text is too short to need one."""
        return max(len(self.chain) - self.margin, 0)

    @property
    def stores(self) -> bool:
        return self.claim is not None and not self.claim.released and self.storage_error is None

    @property
    def halted(self) -> bool:
        return self.cancelled or (self.strict and self.storage_error is not None)

    def cancel(self) -> None:
        """The job ends between two engine steps, once what it has finished is stored."""
        self.cancelled = True
        self.progressed.ring()
