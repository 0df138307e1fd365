"""Mounting, serving and unmounting. Every use of pyfuse3's private names is here."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pyfuse3
import trio

from kvfs.errors import CannotStart
from kvfs.fs.operations import Operations

_MAX_TASKS = 100_000  # every waiting caller occupies one


class Session:
    def __init__(self, operations: Operations) -> None:
        self._operations = operations

    @contextmanager
    def mounted(
        self, directory: Path, source: str, *, allow_other: bool, read_only: bool
    ) -> Iterator[None]:
        name = source.replace("\\", "\\\\").replace(",", "\\,")
        options = {"default_permissions", "auto_unmount", "subtype=kvfs", f"fsname={name}"}
        if allow_other:
            options.add("allow_other")
        if read_only:
            options.add("ro")
        try:
            pyfuse3.init(self._operations, str(directory), options)
        except RuntimeError:
            raise CannotStart(
                f"cannot mount on {directory}: check that the fuse3 package is installed "
                "and that you own the directory"
            ) from None
        try:
            with _never_blocking():
                yield
        finally:
            pyfuse3.close()

    async def serve(self) -> None:
        """Returns when the filesystem has been unmounted from outside."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._operations.interrupts.watch_forever)
            nursery.start_soon(self._operations.invalidation.run_forever)
            await pyfuse3.main(max_tasks=_MAX_TASKS)
            nursery.cancel_scope.cancel()

    def release_files(self) -> None:
        self._operations.release_all()


@contextmanager
def _never_blocking() -> Iterator[None]:
    """Keep pyfuse3 from freezing the process.

    It waits for /dev/fuse to be readable, then reads it with the GIL held. If the client was
    killed in between, that read blocks every thread. So the descriptor is made non-blocking,
    and a worker that finds nothing starts over.
    """
    private: Any = pyfuse3
    loop = private._session_loop

    async def restarting_loop(*arguments: Any) -> None:
        while True:
            with suppress(BlockingIOError):
                return await loop(*arguments)  # type: ignore[no-any-return]

    for fd in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):
            if os.readlink(f"/proc/self/fd/{fd}") == "/dev/fuse":
                os.set_blocking(int(fd), False)
    private._session_loop = restarting_loop
    try:
        yield
    finally:
        private._session_loop = loop
