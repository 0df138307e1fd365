"""A request to the runner, the job that it becomes, and the account of how that went."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import trio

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
class Usage:
    reused_tokens: int = 0
    computed_tokens: int = 0
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    waited_steps: int = 0
    seconds: float = 0.0
    decode_seconds: float = 0.0
    finish_reason: str | None = None
    miss: Miss | None = None

    def after(self, prefill: "Usage") -> None:
        """Count a prefill that was done for this job's sake as part of it."""
        self.reused_tokens = max(self.reused_tokens - prefill.computed_tokens, 0)
        self.computed_tokens += prefill.computed_tokens
        self.seconds += prefill.seconds
        self.decode_seconds += prefill.decode_seconds
        self.miss = prefill.miss or self.miss

    def as_json(self) -> dict[str, Any]:
        """The keys are those of `last` in meta.json, and are stored."""
        miss = self.miss
        return {
            "reused_tokens": self.reused_tokens,
            "computed_tokens": self.computed_tokens,
            "generated_tokens": self.generated_tokens,
            "drafted_tokens": self.drafted_tokens,
            "accepted_tokens": self.accepted_tokens,
            "waited_steps": self.waited_steps,
            "seconds": self.seconds,
            "decode_seconds": self.decode_seconds,
            "finish_reason": self.finish_reason,
            "miss": miss and {"token": miss.token, "text": miss.text, "cause": miss.cause},
        }


@dataclass
class RunnerCounts:
    computed_tokens: int = 0
    reused_tokens: int = 0
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    restored_tokens: int = 0
    engine_steps: int = 0
    decode_seconds: float = 0.0
    restore_seconds: float = 0.0


@dataclass(frozen=True, eq=False)
class Request:
    chain: Chain
    # Keeps the state of the tokens. Without a claim nothing is stored.
    claim: Claim | None = None
    # Whether failing to store fails the job.
    strict: bool = False
    # How far before the end the final checkpoint stands, and where others are wanted.
    margin: int = MARGIN
    marks: Sequence[int] = ()
    opening: int = 0  # how many tokens come before a conversation's first reply
    # What to do with the state once it is in the context.
    generation: Generation | None = None
    state_file: str | None = None
    # Whether a long prefill should wait until the engine has nothing else to do.
    patient: bool = False
    # Whether it is a request of its own in the hit rate, and a prefill that was done for its sake.
    counted: bool = True
    after: Usage | None = None
    quotable: bool = True  # whether a miss may quote its text

    @property
    def goes_on(self) -> bool:
        """Whether it finishes what an earlier request began."""
        return self.patient or bool(self.after and self.after.computed_tokens)

    @property
    def final(self) -> int:
        """The position of the final checkpoint, or 0 if the text is too short to need one."""
        return max(len(self.chain) - self.margin, 0)


class Job:
    """Its submitter may wait, cancel and read. The rest is the runner's."""

    def __init__(self, request: Request, progressed: Bell) -> None:
        self.request, self.chain, self.claim = request, request.chain, request.claim
        self.generation = request.generation
        self.usage = Usage()
        self.position = 0
        self.progressed = progressed
        self.done = False
        self.error: Exception | None = None
        self.resources = ExitStack()  # are freed when it ends, whether or not anybody waits
        self.required: dict[Key, int] = {}  # blobs and their sizes
        self.cancelled = False
        self.fetching = trio.CancelScope()
        self.met_damage = False
        self.storage_error: Exception | None = None

    @property
    def stores(self) -> bool:
        return self.claim is not None and not self.claim.released and self.storage_error is None

    @property
    def halted(self) -> bool:
        return self.cancelled or (self.request.strict and self.storage_error is not None)

    async def wait(self) -> None:
        await self.progressed.until(lambda: self.done)
        if self.error:
            raise self.error

    def cancel(self) -> None:
        """The job ends between two engine steps, once what it has finished is stored."""
        self.cancelled = True
        self.fetching.cancel()
        self.progressed.ring()
