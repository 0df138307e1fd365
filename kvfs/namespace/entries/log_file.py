"""/.kvfs/log. Whoever has it open sees it only grow, and a new lookup finds only what is kept."""

from kvfs.files.node import Node
from kvfs.names import LOG
from kvfs.namespace.entries.base import Attributes, Handle, Numbering
from kvfs.namespace.entries.control import overwrite_report, private
from kvfs.namespace.entries.derived import Derived, Place
from kvfs.prefixes.log import Log
from kvfs.processes import Caller


class LogFile(Derived):
    def __init__(self, place: Place, log: Log) -> None:
        super().__init__(place, LOG)
        self._log, self._start = log, log.dropped
        self.inode = Numbering.LOG.inode(log.dropped + 1)

    async def attributes(self) -> Attributes:
        log = self._log
        size = log.dropped + len(log.data) - self._start
        return private(self.folder)._replace(
            size=size, mtime_ns=log.mtime_ns, ctime_ns=log.mtime_ns
        )

    async def content(self) -> bytes:
        return bytes(self._log.data)

    async def reader(self, caller: Caller) -> Handle:
        return _Follower(self._log, self._start)

    def overwrite(self, node: Node, caller: Caller) -> None:
        overwrite_report(self, node)


class _Follower(Handle):
    def __init__(self, log: Log, start: int) -> None:
        self._log, self._start = log, start

    async def read(self, offset: int, size: int) -> bytes:
        """A reader that has fallen behind skips what was dropped."""
        self._start = max(self._start, self._log.dropped - offset)
        place = self._start + offset - self._log.dropped
        return bytes(self._log.data[place : place + size])
