"""An answer in the making, as asks and HTTP requests both see it."""

import itertools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import trio

from kvfs.bell import Bell
from kvfs.chat.reply import Part, Reply
from kvfs.errors import Stopped
from kvfs.files.database import digest
from kvfs.files.tree import Access, Node
from kvfs.prefixes.evidence import seal
from kvfs.prefixes.record import Extent
from kvfs.runner.job import Job, Report


class Answer:
    def __init__(self) -> None:
        self.job: Job | None = None
        self.done = False
        self.error: Exception | None = None
        self._changed = Bell()
        self._preparing = trio.CancelScope()

    @property
    def reply(self) -> Reply:
        assert self.job is not None and self.job.generation is not None
        return self.job.generation.reply

    @property
    def report(self) -> Report:
        assert self.job is not None
        return self.job.report

    @property
    def prompt_tokens(self) -> int:
        assert self.job is not None
        return len(self.job.chain)

    def attach(self, job: Job) -> None:
        self.job = job
        job.progressed = self._changed

    async def parts_after(self, count: int) -> list[Part]:
        """Wait for more than `count` parts. An empty list is the end."""
        await self._changed.until(lambda: self.done or (self.job and self.reply.parts[count:]))
        if self.error:
            raise self.error
        return self.reply.parts[count:] if self.job else []

    async def wait(self) -> None:
        await self._changed.until(lambda: self.done)
        if self.error:
            raise self.error

    async def unless_ended(self, work: Callable[[], Awaitable[None]]) -> None:
        """Do something for this answer's sake, and give it up if the answer ends meanwhile."""
        if not self.done:
            with trio.CancelScope() as self._preparing:
                await work()

    def end(self, error: Exception | None = None) -> None:
        """Tell the readers. With an error, this also stops the work."""
        if not self.done:
            self.done, self.error = True, error
            self._changed.ring()
            self._preparing.cancel()
            if error and self.job:
                self.job.cancel()

    def cancel(self) -> None:
        self.end(Stopped("it was interrupted"))


@dataclass(eq=False)
class Ask:
    """An ask from the time that it is written until its answer is a file."""

    file: Node
    answer_name: str
    access: Access  # of the answer
    put: bool  # whether the file was put in place whole, so that it may be an old one
    copied: bool
    question: bytes | None = None  # once its writers have closed it
    written: float = 0.0
    waiting_for: str | None = None
    # Set when it has started or ended. Until then an earlier answer may still be in place.
    judged: trio.Event = field(default_factory=trio.Event)
    # The source as it was stored and as it was read, which differ during an append.
    sources: tuple[tuple[str, Extent] | None, ...] = ()
    makes_way_for: int | None = None  # a process that is about to create a file as its answer

    answer: Answer = field(default_factory=Answer)
    text: bytearray = field(default_factory=bytearray)
    parts_read: int = 0
    whole: bytes | None = None
    readers: int = 0
    serial: int = field(default_factory=itertools.count().__next__)

    @property
    def seal(self) -> str:
        assert self.question is not None
        return seal(digest(self.question))
