"""Telling a program that copies a whole prefix from one that writes a new one.

The two make the same calls, and need opposite things: a copy must start no work, and cp fails
if a name that it is about to create is already there.
"""

import time
from dataclasses import dataclass, field

from kvfs.prefixes.names import answer_name
from kvfs.processes import has_ended, is_fork_of
from kvfs.store.index import Blob

QUIET_SECONDS = 2.0
LINGER_SECONDS = 3.0


@dataclass(eq=False)
class Copier:
    """A process that is copying, perhaps into many directories."""

    pid: int
    active: float = field(default_factory=time.monotonic)

    def stir(self) -> None:
        self.active = time.monotonic()

    @property
    def finished(self) -> bool:
        return time.monotonic() - self.active > QUIET_SECONDS or has_ended(self.pid)


@dataclass
class Visitors:
    """The processes that one directory treats specially."""

    maker: int | None = None
    copier: Copier | None = None
    # Set once the copier may no longer see the daemon's names, except these, which it has made.
    copier_sees: set[str] | None = None
    # The daemon's names cannot really be removed. They hide from whoever tries, for a while.
    removed: dict[tuple[int, str], float] = field(default_factory=dict)
    answered: dict[tuple[int, str], float] = field(default_factory=dict)
    # The blobs that each process with chunks/ open has listed. `rm -r` fails if one vanishes.
    listed: dict[int, dict[str, Blob]] = field(default_factory=dict)

    def is_copier(self, pid: int) -> bool:
        """rsync is two processes: one makes the directories, and its fork writes the files."""
        if self.copier is None:
            return False
        known = self.copier.pid
        return pid == known or is_fork_of(pid, known) or is_fork_of(known, pid)

    def is_makers_fork(self, pid: int) -> bool:
        return self.maker is not None and is_fork_of(pid, self.maker)

    def brought_answer(self, ask: str, pid: int) -> bool:
        return self.answered.pop((pid, answer_name(ask) or ""), None) is not None

    def hides(self, name: str, pid: int) -> bool:
        blind = self.copier_sees is not None and self.is_copier(pid)
        return (blind and name not in (self.copier_sees or ())) or (pid, name) in self.removed

    def made(self, name: str, pid: int) -> None:
        self.removed.pop((pid, name), None)
        if self.copier_sees is not None:
            self.copier_sees.add(name)

    def remove(self, name: str, pid: int) -> None:
        self.removed[pid, name] = time.monotonic() + LINGER_SECONDS

    def expire(self) -> None:
        now = time.monotonic()
        self.removed, self.answered = (
            {key: until for key, until in marks.items() if until > now}
            for marks in (self.removed, self.answered)
        )

    def end_copy(self) -> None:
        self.copier = self.copier_sees = None
        self.removed.clear()
        self.answered.clear()
