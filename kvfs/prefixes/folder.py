"""What the daemon knows about one directory, and how that follows the files in it."""

import stat

import trio

from kvfs.files.tree import Node
from kvfs.prefixes import names
from kvfs.prefixes.answers import Ask
from kvfs.prefixes.copying import Copy
from kvfs.prefixes.displaced import Displaced
from kvfs.prefixes.intake import Intake
from kvfs.prefixes.pairs import Pairs
from kvfs.prefixes.prefix import Prefill, Prefix
from kvfs.prefixes.prompts import Reading
from kvfs.prefixes.record import Extent
from kvfs.prefixes.services import Services
from kvfs.runner.job import Report
from kvfs.store.index import Blob

# Editors remove a file to save it, and scripts cut one short to write it in parts.
LINGER_SECONDS = 3.0
_MOST_PROBLEMS = 200


class Folder:
    def __init__(self, services: Services, directory: Node) -> None:
        self.directory = directory
        self.prefix: Prefix | None = None
        self.text: tuple[str, Extent] | None = None  # the source, as of the last refresh
        self.copy = Copy()
        self.intake: Intake | None = None
        self.displaced = Displaced(services, directory)
        self.pairs = Pairs()
        self.asks: dict[str, Ask] = {}  # by the answer's name
        self.sourceless_asks: dict[str, Node] = {}
        self.problems: dict[str, str] = {}
        # The blobs that each process with chunks/ open has listed. `rm -r` fails if one vanishes.
        self.listed: dict[int, dict[str, Blob]] = {}
        self.state_file: tuple[Extent, int] | None = None  # the size that it last came to
        self._services = services
        self._linger_until: float | None = None

    @property
    def is_control(self) -> bool:
        return self.directory.path == names.CONTROL

    @property
    def source(self) -> Node | None:
        files = filter(None, map(self.directory.children.get, names.SOURCES))
        return next((file for file in files if stat.S_ISREG(file.access.mode)), None)

    @property
    def live_prefix(self) -> Prefix | None:
        """A prefix outlasts its source for a moment."""
        return self.prefix if self.text else None

    @property
    def is_being_edited(self) -> bool:
        return bool(self._services.files[self.source].writable)

    @property
    def held_back(self) -> bool:
        """Whether a prefill is waiting for a copy to end."""
        waits = self.copy.going and self.copy.brings_state
        return waits and bool(self.prefix and not self.prefix.ready)

    def has_judged(self, answer: str) -> bool:
        """Whether an answer's ask is here, and waits for nothing."""
        name = names.ask_name(answer)
        waits = answer in self.asks or name in self.sourceless_asks
        return name in self.directory.children and not waits

    def report(self, name: str, problem: str | None) -> None:
        """Set or clear a line of `status`."""
        self.problems.pop(name, None)
        if problem:
            self.problems[name] = problem
            if len(self.problems) > _MOST_PROBLEMS:
                del self.problems[next(iter(self.problems))]

    def refresh(self, note: bytes = b"") -> None:
        """Follow a change to the directory's names, or to its source's text."""
        source, old = self.source, self.text
        self.text = (source.name, Extent(source.size, source.digest)) if source else None
        if old and source is None:
            self.linger()
        if self.prefix is None:
            if source:
                self.displaced.clear_names()
                self.prefix = Prefix(self._services, self.directory, source, note, self.rest)
        elif source is None:
            if self.prefix.prefill:
                self.prefix.prefill.stop()
        elif self.text != old or source is not self.prefix.source:
            self.displaced.clear_names()
            self.prefix.rewritten(source)
        if self.prefix:
            self.prefix.repin()

    def linger(self, seconds: float = LINGER_SECONDS) -> None:
        """Keep the old text's state for a while after the source has come to rest."""
        self._linger_until = trio.current_time() + seconds if seconds else None

    def open_intake(self) -> Intake:
        if self.intake is None:
            self.intake = Intake(self._services.store, self.report)
        return self.intake

    async def take_in(self) -> None:
        """Match the blobs that have been copied in with the source, if there is one yet.

        A chunks directory without a source stays, for the source that may yet come.
        """
        if prefix := self.live_prefix:
            reading = await prefix.read() if self.intake or not prefix.measured else None
            if self.intake and isinstance(reading, Reading) and not prefix.gone:
                self.intake.hand_over(prefix, reading)
            if self.intake and not (self.intake.busy or self.copy.going):
                self.close_intake()

    def close_intake(self) -> None:
        if self.intake:
            self.intake.close()
            self.intake = None

    def complete_copy(self) -> None:
        """The copier is done: compute whatever it did not bring."""
        if (prefix := self.live_prefix) is None:
            return
        self._services.spawn(self.take_in)
        if prefix.ready:
            prefix.note(Report(reused_tokens=prefix.record.tokens))
            prefix.record.was_ready = True
            prefix.share()
        elif not self._services.files[prefix.source].rewriters:
            self.prefill_soon()
        prefix.settled.ring()

    def prefill_soon(self, *, unattended: bool = True) -> None:
        if (prefix := self.live_prefix) and not self._services.stopping:
            prefix.start(Prefill(unattended=unattended))

    async def until_current(self, pid: int) -> None:
        """Wait for a prefill that nobody else is waiting for, so that no report is stale."""
        prefix = self.prefix
        if prefix is not None and not self.copy.includes(pid):
            await prefix.settled.until(
                lambda: (
                    prefix.gone
                    or not (self.held_back or (prefix.prefill and prefix.prefill.unattended))
                )
            )

    def rest(self) -> bool:
        """Let go of what was kept for a change that is over. Returns whether it is."""
        prefix, now = self.prefix, trio.current_time()
        if prefix and self.text and (prefix.prefill or self.is_being_edited or self.copy.going):
            self._linger_until = self._linger_until and now + LINGER_SECONDS
            return False
        if self._linger_until and now < self._linger_until:
            return False
        self._linger_until = None
        self.displaced.rest()
        if prefix and self.text:
            prefix.forget_old_text()
        elif prefix:
            self.discard()
        return True

    def discard(self) -> None:
        self.close_intake()
        self.problems.clear()
        if self.prefix:
            self._services.announce(self.directory, names.CHUNKS)
            self.prefix.discard()
            self.prefix = None
