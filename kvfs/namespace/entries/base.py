"""What every entry and open file can be asked. By default they refuse."""

import errno
import os
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from kvfs.files.node import Access
from kvfs.processes import Caller


def refusal(code: int) -> OSError:
    return OSError(code, os.strerror(code))


class Numbering(IntEnum):
    """The low bits of an inode number. The rest tell entries of one sort apart."""

    STORED = 1  # so that the root, whose id is 1, can be inode 1
    CHUNK = 2
    ARRIVAL = 3
    PENDING = 4
    COPIED = 5
    # This and those above it, one for each name. cp copies in the order of inodes, and a
    # directory's own names then come before its files, which proves a copy from its start.
    DERIVED = 6
    LOG = 15

    def inode(self, serial: int) -> int:
        return ((serial - 1) % 2**59 << 4) | self


class Attributes(NamedTuple):
    access: Access
    size: int
    mtime_ns: int
    ctime_ns: int
    links: int = 1
    # Whether the kernel may remember the name, and these values.
    keep_name: bool = False
    keep_values: bool = False


class Setting(NamedTuple):
    """What a chmod, chown or utime sets."""

    mode: int | None
    uid: int | None
    gid: int | None
    mtime_ns: int | None

    def applied(self, access: Access) -> Access:
        new = zip((self.mode, self.uid, self.gid), access, strict=True)
        return Access(*(old if value is None else value for value, old in new))


class Handle:
    """An open file."""

    direct = True  # whether reads bypass the kernel's page cache
    # A stream cannot seek. That also keeps sendfile, which trusts the size, from cutting it short.
    stream = False

    async def read(self, offset: int, size: int) -> bytes:
        return b""

    def write(self, offset: int, data: bytes) -> None:
        raise refusal(errno.EBADF)

    async def drain(self) -> None:
        """Follows each write, to do what of it may be slow."""

    def truncate(self, size: int) -> None:
        pass

    async def sync(self) -> None:
        pass

    async def flush(self) -> None:
        """A descriptor is being closed. The caller waits, and gets any error."""

    def interrupted(self) -> None:
        """The process that has it open was told to stop."""

    def release(self) -> None:
        """The last descriptor was closed. Nobody waits."""


class Entry:
    inode: int
    grows = False

    async def attributes(self) -> Attributes:
        raise NotImplementedError

    async def until_sized(self, caller: Caller) -> None:
        """For one that `grows`: wait, if the caller would take the present size for the whole."""

    async def change(self, change: Setting, caller: Caller) -> None:
        """Copiers set times and modes on everything, so the daemon's files ignore it."""

    async def open(self, flags: int, caller: Caller) -> Handle:
        raise refusal(errno.EISDIR)

    async def content(self) -> bytes:
        """All of a small file, to make a copy of it."""
        raise refusal(errno.EXDEV)


class Directory(Entry):
    def lookup(self, name: str, caller: Caller) -> Entry | None:
        raise NotImplementedError

    async def listing(self, caller: Caller) -> Sequence[str]:
        raise NotImplementedError

    def end_listing(self, caller: Caller) -> None:
        pass

    async def sync(self) -> None:
        pass

    async def create(
        self, name: str, mode: int, flags: int, caller: Caller
    ) -> tuple[Entry, Handle]:
        raise NotImplementedError

    async def link(self, entry: Entry, name: str, caller: Caller) -> Entry:
        raise NotImplementedError

    async def rename(self, name: str, target: "Directory", new_name: str, caller: Caller) -> None:
        raise NotImplementedError

    async def remove(self, name: str, caller: Caller) -> None:
        raise NotImplementedError

    async def mkdir(self, name: str, mode: int, caller: Caller) -> Entry:
        raise refusal(errno.EPERM)

    async def symlink(self, name: str, target: bytes, caller: Caller) -> Entry:
        raise refusal(errno.EPERM)

    def existing(self, name: str, caller: Caller) -> Entry:
        if (entry := self.lookup(name, caller)) is None:
            raise refusal(errno.ENOENT)
        return entry


def writes(flags: int) -> bool:
    return flags & os.O_ACCMODE != os.O_RDONLY
