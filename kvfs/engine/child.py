"""A process that runs llama.cpp for the daemon, so that no abort can end the mount."""

import os
import platform
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from ctypes.util import find_library
from functools import cache, partial
from multiprocessing.connection import Connection
from typing import Any

from kvfs.engine.messages import NUDGE_OFFSET
from kvfs.errors import Failed

JEMALLOC = "libjemalloc.so.2"
_CRASHES = {signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL}
# OpenMP's threads wait for each other at every barrier by spinning, for milliseconds. If another
# program has taken a core, the one that they wait for cannot run meanwhile. Fewer spins than
# these slow a quiet machine, and more slow the tenth of a second until `Pace` has noticed.
_SPINS_BEFORE_SLEEPING = "100000"
# The kernel kills a child when the thread that started it ends, so one lasting thread starts all.
_starter = ThreadPoolExecutor(1, "starter")


class Died(Failed):
    """A child has ended. `note` is what it had last written down about its work."""

    def __init__(self, status: int, note: bytes) -> None:
        self.crashed = -status in _CRASHES
        self.overran = -status == signal.SIGPROF
        self.note = note
        cause = f"ended with status {status}" if status >= 0 else signal.strsignal(-status)
        super().__init__(f"llama.cpp died ({cause})")


class Child:
    """Each line carries one call at a time, and a thread of the child serves it."""

    def __init__(self, role: str, lines: int = 1, *, computes: bool = False) -> None:
        ours, theirs = zip(*(socket.socketpair() for _ in range(lines)), strict=True)
        self._note = os.memfd_create("note")
        self.lifeline, held = os.pipe()  # readable once the child has ended
        passed = [self._note, *(end.fileno() for end in theirs)]
        command = [sys.executable, "-P", "-m", "kvfs.engine.native", role, str(os.getpid())]
        start = partial(
            subprocess.Popen,
            [*command, *map(str, passed)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[held, *passed],
            env=_environment(computes),
        )
        self._lines = [(Connection(end.detach()), threading.Lock()) for end in ours]
        try:
            self._process = _starter.submit(start).result()
        except OSError:
            os.close(self._note)
            os.close(self.lifeline)
            raise
        finally:
            os.close(held)
            for end in theirs:
                end.close()
        self.pid = self._process.pid
        self._death: tuple[int, bytes] | None = None
        self._dying = threading.Lock()

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def line(self, number: int = 0) -> Any:
        """An object whose methods are those of the child's, and block. They may raise `Died`."""
        return _Proxy(self, number)

    def call(self, number: int, method: str, *arguments: Any) -> Any:
        connection, lock = self._lines[number]
        with lock:
            try:
                connection.send((method, arguments))
                result, error = connection.recv()
            except (EOFError, OSError):
                raise Died(*self._end()) from None
        if error:
            raise error
        return result

    def nudge(self) -> None:
        """Ask it to answer the present call soon."""
        with self._dying:
            if self._death is None:
                os.pwrite(self._note, b"\1", NUDGE_OFFSET)

    def close(self) -> None:
        """It keeps nothing that is not stored, so it is simply killed."""
        self._end()
        for connection, lock in self._lines:
            with lock:
                connection.close()
        with suppress(OSError):
            os.close(self.lifeline)
        self.lifeline = -1

    def _end(self) -> tuple[int, bytes]:
        with self._dying:
            if self._death is None:
                self._process.kill()  # one that is already ending keeps its own status
                self._death = self._process.wait(), os.pread(self._note, NUDGE_OFFSET, 0)
                os.close(self._note)
            return self._death


class _Proxy:
    def __init__(self, child: Child, number: int) -> None:
        self._call = partial(child.call, number)

    def __getattr__(self, method: str) -> Any:
        return partial(self._call, method)


def _environment(computes: bool) -> dict[str, str]:
    """What the user has set stays."""
    defaults = {"GGML_NO_BACKTRACE": "1"}
    if "OMP_WAIT_POLICY" not in os.environ:
        defaults["GOMP_SPINCOUNT"] = _SPINS_BEFORE_SLEEPING
    if computes and jemalloc_helps():
        defaults["LD_PRELOAD"] = JEMALLOC
    return defaults | os.environ


@cache
def jemalloc_helps() -> bool:
    """It makes a long prefill on the CPU up to a fifth faster.

    llama.cpp keeps its attention tiles in a buffer from `new[]`. The C library aligns that to 16
    bytes, so wide vector loads straddle cache lines unless it is lucky. jemalloc starts every large
    allocation on a cache line. ARM's vectors are mostly 16 bytes, and there jemalloc aborts if it
    was built for smaller pages.
    """
    return platform.machine() == "x86_64" and find_library("jemalloc") == JEMALLOC
