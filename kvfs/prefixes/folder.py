"""What the daemon knows about one directory, and how that follows the files in it."""

import itertools
import stat
import time
from dataclasses import dataclass, field

from kvfs.errors import Failed
from kvfs.files.tree import Access, Node
from kvfs.prefixes import names
from kvfs.prefixes.answers import Answer
from kvfs.prefixes.displaced import Displaced
from kvfs.prefixes.intake import Intake
from kvfs.prefixes.prefix import Prefill, Prefix
from kvfs.prefixes.prompts import Reading
from kvfs.prefixes.record import Extent
from kvfs.prefixes.services import Services
from kvfs.prefixes.visitors import LINGER_SECONDS, Visitors
from kvfs.runner.job import Report

_MOST_PROBLEMS = 200


@dataclass(eq=False)
class Ask:
    """An ask from the time it is opened until its answer is a file."""

    name: str
    access: Access
    answer: Answer = field(default_factory=Answer)
    opened_ns: int = field(default_factory=time.time_ns)
    text: bytearray = field(default_factory=bytearray)
    parts_read: int = 0
    readers: int = 0
    serial: int = field(default_factory=itertools.count().__next__)


class Folder:
    def __init__(self, services: Services, directory: Node) -> None:
        self.directory = directory
        self.prefix: Prefix | None = None
        self.intake: Intake | None = None
        self.visitors = Visitors()
        self.displaced = Displaced(services, directory, self.visitors)
        self.asks: dict[str, Ask] = {}  # by the answer's name
        self.problems: dict[str, str] = {}
        self.source_writers = 0
        self.state_file: tuple[Extent, int] | None = None  # the size that it last came to
        self._services = services
        self._seen: tuple[str, Extent] | None = None
        self._linger_until = 0.0

    @property
    def is_control(self) -> bool:
        return self.directory.path == names.CONTROL

    @property
    def source(self) -> Node | None:
        files = filter(None, map(self.directory.children.get, names.SOURCES))
        return next((file for file in files if stat.S_ISREG(file.access.mode)), None)

    @property
    def live_prefix(self) -> Prefix | None:
        """A prefix outlasts its source for a moment, since editors remove that to save it."""
        return self.prefix if self._seen else None

    @property
    def being_written(self) -> bool:
        return bool(self.source_writers or (self.intake and self.intake.busy))

    @property
    def held_back(self) -> bool:
        """Whether a prefill is waiting for a copy to end."""
        return self.visitors.copier is not None and bool(self.prefix and not self.prefix.ready)

    def report(self, name: str, problem: str | None) -> None:
        """Set or clear a line of `status`."""
        self.problems.pop(name, None)
        if problem:
            self.problems[name] = problem
            if len(self.problems) > _MOST_PROBLEMS:
                del self.problems[next(iter(self.problems))]

    def refresh(self, note: bytes = b"") -> None:
        """Follow a change to the directory's names, or to its source's text."""
        source = self.source
        seen = (source.name, Extent(source.size, source.digest)) if source else None
        if self.prefix is None:
            if source:
                self.displaced.clear_names()
                self.prefix = Prefix(self._services, self.directory, source, note, self.rest)
        elif source is None:
            if self._seen:
                self._linger_until = time.monotonic() + LINGER_SECONDS
                if self.prefix.prefill:
                    self.prefix.prefill.stop()
        elif seen != self._seen or source is not self.prefix.source:
            self.displaced.clear_names()
            self.prefix.rewritten(source)
        if seen != self._seen:
            for ask in list(self.asks.values()):
                self.fail(ask, Failed("the source changed before the answer was complete"))
        self._seen = seen
        if self.prefix:
            self.prefix.repin()

    def note_writer(self, name: str, pid: int) -> None:
        """Only a copier writes an answer. The ask that it brings next belongs with it."""
        if self.live_prefix and names.is_answer(name):
            self.visitors.answered[pid, name] = time.monotonic() + LINGER_SECONDS

    def fail(self, ask: Ask, error: Exception) -> None:
        """The answer goes, and its readers get an error."""
        if not ask.answer.done:
            ask.answer.end(Failed(str(error)))
            self.asks = {name: other for name, other in self.asks.items() if other is not ask}
            self.report(ask.name, str(error))

    def open_intake(self) -> Intake:
        if self.intake is None:
            self.intake = Intake(self._services.store, self.report)
        self.displaced.prefix_is_arriving()
        return self.intake

    async def take_in(self) -> None:
        """Match what has been copied in with the source, if there is one yet."""
        if prefix := self.live_prefix:
            reading = await prefix.read()
            if self.intake and isinstance(reading, Reading) and not prefix.gone:
                self.intake.hand_over(prefix, reading)

    async def end_copy(self) -> None:
        """A chunks directory without a source stays, for the source that may yet come."""
        self.visitors.end_copy()
        if prefix := self.live_prefix:
            self.visitors.maker = None
            self.displaced.copy_ended()
            prefix.settled.ring()
        if self.live_prefix and self.intake:
            await self.take_in()
            if self.intake and not (self.intake.busy or self.visitors.copier):
                self.close_intake()

    def complete_copy(self) -> None:
        """The copier is done: compute whatever it did not bring."""
        self.visitors.end_copy()
        self._services.spawn(self.end_copy)
        if (prefix := self.live_prefix) and prefix.ready:
            prefix.note(Report(reused_tokens=prefix.record.tokens))
            prefix.record.was_ready = True
            prefix.share()
        else:
            self.prefill_soon()

    def close_intake(self) -> None:
        if self.intake:
            self.intake.close()
            self.intake = None

    def prefill_soon(self, *, unattended: bool = True) -> None:
        if (prefix := self.live_prefix) and not self._services.stopping:
            prefix.start(Prefill(unattended=unattended))

    async def until_current(self, pid: int) -> None:
        """Wait for a prefill that nobody else is waiting for, so that no report is stale."""
        prefix = self.prefix
        if prefix is not None and not self.visitors.is_copier(pid):
            await prefix.settled.until(
                lambda: (
                    prefix.gone
                    or not (self.held_back or (prefix.prefill and prefix.prefill.unattended))
                )
            )

    def rest(self) -> bool:
        """Let go of what was kept for a change that is over.

        Returns whether nothing is left to wait for, except the end of a copy.
        """
        self.visitors.expire()
        prefix = self.prefix
        if prefix and not self._seen and time.monotonic() > self._linger_until:
            self.discard()
        elif prefix and (not self._seen or prefix.prefill or self.source_writers):
            return False
        elif prefix and not self.visitors.copier:
            prefix.forget_old_text()
        return not (self.visitors.removed or self.visitors.answered)

    def discard(self) -> None:
        self.close_intake()
        self.problems.clear()
        if self.prefix:
            self._services.announce(self.directory, names.CHUNKS)
            self.prefix.discard()
            self.prefix = None
