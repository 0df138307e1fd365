"""What /proc says about the processes that use the mount."""

import os
import re
import signal
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

_STOPPING = sum(
    1 << (number - 1)
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGKILL, signal.SIGTERM)
)
_MOST_BYTES = 65536
_FIELD = re.compile(r"\n(Name|State|Tgid|Threads|SigPnd|ShdPnd|SigBlk):\t(.*)")


class Process(NamedTuple):
    """Every process outside the daemon's pid namespace has pid 0 and no name."""

    pid: int
    name: str


@dataclass(frozen=True)
class Caller:
    """Who makes a call, as FUSE says it."""

    thread: int
    uid: int
    gid: int

    @cached_property
    def process(self) -> Process:
        """Ask during the call, since the thread may end after it."""
        status = _status(self.thread)
        return Process(int(status.get("Tgid", self.thread)), status.get("Name", ""))


def pid_namespace() -> int:
    """A pid names a process only to those who share this."""
    return os.stat("/proc/self/ns/pid").st_ino


def has_ended(pid: int) -> bool:
    """A main thread is a zombie before the others have ended, and until then files stay open."""
    status = _status(pid)
    return pid != 0 and (not status or (status["State"][0] in "ZX" and int(status["Threads"]) < 2))


def is_being_stopped(pid: int) -> bool:
    """Whether a signal that ends or interrupts a program is waiting for one of its threads."""
    for status in map(_status, _numbers(f"/proc/{pid}/task")):
        if status.get("State", "Z")[0] not in "ZX":
            pending = int(status["SigPnd"], 16) | int(status["ShdPnd"], 16)
            if pending & ~int(status["SigBlk"], 16) & _STOPPING:
                return True
    return False


def has_open(pid: int, path: str) -> bool:
    """Whether a process has a descriptor of a file whose path ends so."""
    for fd in _numbers(f"/proc/{pid}/fd"):
        with suppress(OSError):
            if os.readlink(f"/proc/{pid}/fd/{fd}").endswith(f"/{path}"):
                return True
    return False


def descendants(pid: int) -> Iterator[int]:
    for thread in _numbers(f"/proc/{pid}/task"):
        for child in map(int, read_file(f"/proc/{pid}/task/{thread}/children").split()):
            yield child
            yield from descendants(child)


def _status(thread: int) -> dict[str, str]:
    """Empty for one that is gone, or that is in another namespace."""
    return dict(_FIELD.findall("\n" + read_file(f"/proc/{thread}/status")))


def read_file(path: str) -> str:
    """One of the kernel's, or nothing. It makes no file object, which would double the cost."""
    with suppress(OSError):
        fd = os.open(path, os.O_RDONLY)
        try:
            return os.read(fd, _MOST_BYTES).decode(errors="replace")
        finally:
            os.close(fd)
    return ""


def _numbers(directory: str) -> list[int]:
    with suppress(OSError):
        return [int(name) for name in os.listdir(directory)]
    return []
