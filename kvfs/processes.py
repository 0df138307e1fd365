"""What /proc says about the processes that use the mount. FUSE names them by thread id."""

import signal
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_STOPPING = sum(
    1 << (number - 1)
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGKILL, signal.SIGTERM)
)


class Caller(NamedTuple):
    pid: int
    uid: int
    gid: int


def _status(pid: int) -> dict[str, str]:
    """Empty for a process that is gone, or that is in another namespace."""
    try:
        lines = Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines()
    except OSError:
        return {}
    return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}


def has_ended(pid: int) -> bool:
    """A main thread is a zombie before the others have ended, and until then files stay open."""
    status = _status(pid)
    return pid != 0 and (not status or (status["State"][0] in "ZX" and int(status["Threads"]) < 2))


def is_fork_of(pid: int, parent: int) -> bool:
    """Whether a process is a child that still runs its parent's program, as rsync's is."""
    child = _status(pid)
    return child.get("PPid") == str(parent) and child["Name"] == _status(parent).get("Name")


def is_being_stopped(pid: int) -> bool:
    """Whether a signal that ends or interrupts a program is waiting to be delivered."""
    status = _status(pid)
    if status.get("State", "Z").startswith(("Z", "X")):
        return False
    pending = int(status["SigPnd"], 16) | int(status["ShdPnd"], 16)
    return bool(pending & ~int(status["SigBlk"], 16) & _STOPPING)


def descendants(pid: int) -> list[int]:
    found, pending = [], [pid]
    while pending:
        parent = pending.pop()
        with suppress(OSError):
            listed = Path(f"/proc/{parent}/task/{parent}/children").read_text()
            children = [int(child) for child in listed.split()]
            found += children
            pending += children
    return found
