"""Frees callers that are told to stop while they wait.

pyfuse3 does not deliver the kernel's interrupts, and a process that waits for a reply ignores
even SIGKILL. So the waiting processes are watched from outside.
"""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

import trio

from kvfs.bell import Bell
from kvfs.processes import descendants, is_being_stopped

_POLL_SECONDS = 0.08


class Interrupts:
    def __init__(self) -> None:
        self._waiting: dict[trio.CancelScope, int] = {}
        self._someone_waits = Bell()

    @contextmanager
    def watching(self, pid: int) -> Iterator[None]:
        """`pid` opened the file. The caller is that process or one that inherited the file."""
        with trio.CancelScope() as scope:
            self._waiting[scope] = pid
            self._someone_waits.ring()
            try:
                yield
            finally:
                del self._waiting[scope]
        if scope.cancelled_caught:
            raise OSError(errno.EINTR, os.strerror(errno.EINTR))

    async def watch_forever(self) -> None:
        # A process that is not stuck takes its signal at once, so it must be seen twice.
        seen: set[int] = set()
        while True:
            await self._someone_waits.until(lambda: self._waiting)
            await trio.sleep(_POLL_SECONDS)
            openers = set(self._waiting.values())
            stopping = {pid: _stopping(pid, openers) for pid in openers}
            for scope, pid in self._waiting.items():
                if stopping[pid] & seen:
                    scope.cancel()
            seen = set().union(*stopping.values())


def _stopping(opener: int, openers: set[int]) -> set[int]:
    """A descendant that opened a file itself is waiting for that one."""
    heirs = (pid for pid in descendants(opener) if pid not in openers)
    return set(filter(is_being_stopped, (opener, *heirs)))
