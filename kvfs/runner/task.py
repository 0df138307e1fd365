"""One stay of a job in the scheduler."""

from dataclasses import dataclass, field

import numpy as np
import trio

from kvfs.runner.checkpoints import Placement
from kvfs.runner.generation import Generation
from kvfs.runner.job import Job
from kvfs.runner.sequences import Sequence
from kvfs.tokens import Tokens, as_tokens


@dataclass(eq=False)
class Task:
    """Takes a job up to `goal` tokens. A goal short of the end fills a gap in stored state."""

    job: Job
    goal: int
    arrived: float = field(default_factory=trio.current_time)
    served: bool = False
    last_step: int = 0  # the engine step at which it last ran, or else arrived
    suspect: bool = False  # the engine failed while it ran, so it now runs alone
    lost_state: bool = False  # the engine died before it had written a blob
    follows: "tuple[Task, int] | None" = None  # who is to compute its first tokens, and how many
    partings: set[int] = field(default_factory=set)  # where waiting tasks part from this one
    error: Exception | None = None
    done: trio.Event = field(default_factory=trio.Event)
    surplus: list[int] = field(default_factory=list)  # drawn with a draft, after a stop string
    writes: int = 0
    winding_down: bool = False

    # Set each time that the task is given a sequence.
    sequence: Sequence = field(init=False)
    placement: Placement | None = None
    stops: list[int] = field(default_factory=list)  # checkpoints still to write, in order
    next_chunk: int = 0

    @property
    def due_generation(self) -> Generation | None:
        whole = self.goal == len(self.job.chain) and not self.job.cancelled
        return self.job.generation if whole else None

    @property
    def tokens(self) -> Tokens:
        """The prompt, and what was generated before the task last lost its sequence."""
        prompt = self.job.chain.tokens[: self.goal]
        if self.job.generation is None or self.goal < len(self.job.chain):
            return prompt
        return np.concatenate([prompt, as_tokens(self.job.generation.tokens + self.surplus)])

    @property
    def unread(self) -> int:
        """How many tokens are left to prefill."""
        return max(len(self.sequence.tokens) - self.sequence.length, 0)

    @property
    def stretch(self) -> int:
        """How many of those can be read before a checkpoint is due."""
        return self.stops[0] - self.sequence.length if self.stops else self.unread

    @property
    def finished(self) -> bool:
        generation = self.due_generation
        return not (self.unread or (generation and generation.finish_reason is None))
