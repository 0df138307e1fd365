"""The entries that the kernel knows, by inode number."""

import errno
from collections import Counter

import pyfuse3

from kvfs.namespace.entries.base import Attributes, Directory, Entry, refusal

_CACHE_SECONDS = 3600
_BLOCK = 512
_BEST_IO_BYTES = 2**20


class Inodes:
    def __init__(self, root: Directory) -> None:
        self._entries: dict[int, Entry] = {pyfuse3.ROOT_INODE: root}
        self._lookups = Counter[int]({pyfuse3.ROOT_INODE: 1})

    def __getitem__(self, inode: int) -> Entry:
        if inode not in self._entries:
            raise refusal(errno.ESTALE)
        return self._entries[inode]

    def __contains__(self, inode: int) -> bool:
        return inode in self._entries

    def directory(self, inode: int) -> Directory:
        if not isinstance(entry := self[inode], Directory):
            raise refusal(errno.ENOTDIR)
        return entry

    def remember(self, entry: Entry) -> None:
        self._entries[entry.inode] = entry
        self._lookups[entry.inode] += 1

    def forget(self, inode: int, count: int) -> None:
        self._lookups[inode] -= count
        if self._lookups[inode] <= 0 and inode != pyfuse3.ROOT_INODE:
            del self._lookups[inode]
            self._entries.pop(inode, None)


def for_kernel(inode: int, attributes: Attributes) -> pyfuse3.EntryAttributes:
    access, size, mtime_ns, ctime_ns, links, keep_name, keep_values = attributes
    reply = pyfuse3.EntryAttributes()
    reply.st_ino = inode
    reply.st_mode, reply.st_uid, reply.st_gid = access
    reply.st_nlink = links
    reply.st_size = size
    reply.st_blocks = -(-size // _BLOCK)
    reply.st_blksize = _BEST_IO_BYTES
    reply.st_atime_ns = reply.st_mtime_ns = mtime_ns
    reply.st_ctime_ns = ctime_ns
    reply.entry_timeout = keep_name * _CACHE_SECONDS
    reply.attr_timeout = keep_values * _CACHE_SECONDS
    return reply
