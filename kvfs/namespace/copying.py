"""Whether a prefix is being copied into a directory, as a state machine. Pure.

A program that copies a prefix and a script that writes one make the same calls, and need opposite
things: a copy should start no work, and cp fails if a name that it is about to create is there.

    ENDED --a sign--> SUSPECTED --evidence--> PROVEN --quiet, exit, or a last call--> ENDED

A sign is a guess, so a suspected copy may only hide names from the copier and put work off.
Skipping an ask or dropping a file takes evidence, which evidence.py finds in the files' content.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, StrEnum, auto
from typing import NamedTuple

from kvfs.names import CHUNKS, IN_PREFIX, SOURCES, TOKENS, answer_name, is_answer
from kvfs.processes import Process

QUIET_SECONDS = 1.8  # with a tick to notice it, what is hidden appears within 2 seconds
# They write as any script does, but only ever to copy. cp is missing because `cp text prompt`
# is how people write a source.
TOOLS = frozenset({"rclone", "rsync", "tar"})


class Phase(Enum):
    ENDED = auto()
    SUSPECTED = auto()
    PROVEN = auto()


class Act(StrEnum):
    MAKE = auto()  # the directory itself
    CREATE = auto()  # a name that must not exist yet: O_EXCL, or a link
    WRITE = auto()  # a name in any other way
    GO_ON = auto()  # with something that it has begun
    BACKDATE = auto()  # a file, or with no name the directory
    REMOVE = auto()  # one of the daemon's names
    PROVE = auto()  # by bringing evidence
    WAIT = auto()  # for a result


class Call(NamedTuple):
    """What a process did. For anything in the chunks directory, the name is the directory's."""

    act: Act
    name: str
    process: Process
    time: float


@dataclass(frozen=True)
class Copy:
    going: bool = False
    # These three outlast the end, so that a copy that has only stalled goes on where it was.
    copiers: frozenset[int] = frozenset()
    proven: bool = False
    brought: frozenset[str] = frozenset()  # of the sources' names and the daemon's
    last_write: float = 0.0
    finished: bool = False  # its copier has said that no more files will come
    # Who made the directory, until it has shown that it is no copier, and whether it makes names
    # that must not exist yet. Such a copier does not look before it creates.
    maker: int | None = None
    exclusive: bool | None = None
    # The daemon's names cannot really be removed. They hide from whoever tries, for a while.
    removed: frozenset[tuple[int, str]] = frozenset()

    @property
    def phase(self) -> Phase:
        return Phase.ENDED if not self.going else Phase.PROVEN if self.proven else Phase.SUSPECTED

    @property
    def hides_anything(self) -> bool:
        return self.going or bool(self.removed)

    @property
    def brings_state(self) -> bool:
        """Whether its end is the time to compute what is missing."""
        return not self.brought.isdisjoint((*SOURCES, CHUNKS))

    def includes(self, pid: int) -> bool:
        return self.going and pid in self.copiers

    def is_blind(self, pid: int) -> bool:
        """Whether a process would fail on any name that it has not made."""
        return self.includes(pid) and pid == self.maker and bool(self.exclusive)

    def hides(self, name: str, pid: int) -> bool:
        """Whether one of the daemon's names is hidden. Even a careful copier calls mkdir."""
        unexpected = self.is_blind(pid) or (
            name == CHUNKS and self.includes(pid) and pid == self.maker
        )
        return (unexpected and name not in self.brought) or (pid, name) in self.removed

    def after(self, call: Call) -> "Copy":
        act, name, (pid, program), now = call
        if act is Act.MAKE:
            return Copy(maker=pid)
        if act is Act.REMOVE:
            return replace(self, removed=self.removed | {(pid, name)}, last_write=now)
        if program not in TOOLS and self._is_finished_by(call):
            if act is Act.BACKDATE and pid == 0:  # it may be rsync, with the chunks still to send
                return replace(self, finished=True)
            return replace(self.ended(), maker=None, finished=True)
        copy = self._noting_style(call)
        if act is Act.WAIT or not (copy.includes(pid) or copy._is_sign(call)):
            return copy
        return copy._joined(call)

    def is_over(self, now: float, has_ended: Callable[[int], bool]) -> bool:
        gone = self.going and all(map(has_ended, self.copiers))
        return gone or now - self.last_write >= QUIET_SECONDS

    def ended(self) -> "Copy":
        maker = self.maker if self.brought.isdisjoint(SOURCES) else None
        return replace(self, going=False, maker=maker, removed=frozenset())

    def _is_finished_by(self, call: Call) -> bool:
        """A copier dates the directory last. None waits for a result, or writes a source twice."""
        pid = call.process.pid
        if call.act is Act.BACKDATE and not call.name:
            return self.includes(pid)
        if call.act is Act.WAIT:
            if pid == 0 and call.name == TOKENS:  # rsync opens what it is about to replace
                return False
            return self.includes(pid) or (pid == self.maker and not self.going)
        if not (self.going and call.name in SOURCES and call.act in (Act.CREATE, Act.WRITE)):
            return False
        return call.name in self.brought or not (self.includes(pid) or self._is_sign(call))

    def _noting_style(self, call: Call) -> "Copy":
        act, name, (pid, _), _ = call
        if act not in (Act.CREATE, Act.WRITE):
            return self
        exclusive = self.exclusive
        if exclusive is None and pid == self.maker:
            if act is Act.CREATE and _means_something(name):
                exclusive = True
            elif name in SOURCES:
                exclusive = False
        back = {(pid, name)} if name not in SOURCES or self.going else self.removed
        return replace(self, exclusive=exclusive, removed=self.removed - back)

    def _is_sign(self, call: Call) -> bool:
        act, name, (pid, program), _ = call
        if act is Act.PROVE or program in TOOLS:
            return True
        if pid == 0:  # it stands for everybody, who must not all be kept waiting on a guess
            return False
        if act in (Act.CREATE, Act.WRITE) and (name in IN_PREFIX or is_answer(name)):
            return True
        as_copiers_do = act is Act.BACKDATE or (act is Act.CREATE and self.exclusive is not False)
        return pid == self.maker and as_copiers_do and _means_something(name)

    def _joined(self, call: Call) -> "Copy":
        act, name, (pid, _), now = call
        same = self.going or (pid in self.copiers and not self.finished)
        copy = (
            self if same else Copy(maker=self.maker, exclusive=self.exclusive, removed=self.removed)
        )
        return replace(
            copy,
            going=True,
            copiers=copy.copiers | {pid},
            proven=copy.proven or act is Act.PROVE,
            brought=copy.brought | ({name} & {*SOURCES, *IN_PREFIX}),
            last_write=now,
            finished=False,
        )


def _means_something(name: str) -> bool:
    return name in SOURCES or name in IN_PREFIX or is_answer(name) or bool(answer_name(name))
