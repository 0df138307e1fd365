"""Making the kernel forget the names that have changed without its knowledge."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import pyfuse3
import trio

from kvfs.bell import Bell
from kvfs.files.tree import Change
from kvfs.fs.inodes import Inodes
from kvfs.namespace.entries.base import Numbering

Name = tuple[int, bytes]  # with its directory's inode


class Invalidation:
    def __init__(self, inodes: Inodes) -> None:
        self._inodes = inodes
        self._stale: set[Name] = set()
        self._added = Bell()
        self._known: dict[trio.lowlevel.Task, tuple[Name, ...]] = {}

    @contextmanager
    def known(self, *names: Name) -> Iterator[None]:
        """This handler changes these names at the kernel's own request."""
        self._known[task := trio.lowlevel.current_task()] = names
        try:
            yield
        finally:
            del self._known[task]

    def follow(self, change: Change) -> None:
        name = Numbering.STORED.inode(change.directory.id), os.fsencode(change.name)
        if change.relinked and name not in self._known.get(trio.lowlevel.current_task(), ()):
            self._stale.add(name)
            self._added.ring()

    async def run_forever(self) -> None:
        """Outside any handler and in a thread: the kernel may hold a lock until one returns."""
        while True:
            await self._added.until(lambda: self._stale)
            # Only what the kernel knew at the time: invalidating an inode while it is being
            # introduced can make the kernel drop its attributes.
            names, self._stale = [name for name in self._stale if name[0] in self._inodes], set()
            if names:
                await trio.to_thread.run_sync(_invalidate, names, abandon_on_cancel=True)


def _invalidate(names: list[Name]) -> None:
    for inode, name in names:
        with suppress(OSError):  # the kernel has forgotten it already
            pyfuse3.invalidate_inode(inode, attr_only=True)
            pyfuse3.invalidate_entry(inode, name)
