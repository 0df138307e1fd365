"""The files that the daemon shows in a prefix and in /.kvfs."""

import errno
import os
import stat
from contextlib import ExitStack

import trio

from kvfs.errors import KvfsError, describe
from kvfs.files.tree import Access
from kvfs.inputs import read_text
from kvfs.prefixes import names
from kvfs.prefixes.entries.base import Attributes, Entry, Handle, Numbering, refusal, writes
from kvfs.prefixes.folder import Folder
from kvfs.prefixes.library import Library
from kvfs.prefixes.prefix import Prefix
from kvfs.prefixes.prompts import Reading
from kvfs.prefixes.reports import as_json
from kvfs.processes import Caller
from kvfs.runner.job import Job
from kvfs.sizes import parse_size

_NAMES = (*names.IN_PREFIX, *names.IN_CONTROL)
_MAX_QUOTA_TEXT = 256


def derived_inode(folder: Folder, name: str) -> int:
    return Numbering.DERIVED.inode(folder.directory.id * len(_NAMES) + _NAMES.index(name))


def derived_attributes(folder: Folder, size: int) -> Attributes:
    """A prefix's files are as private as its source, which they would give away."""
    node = folder.prefix.source if folder.prefix else folder.directory
    mode = stat.S_IFREG | 0o600 | node.access.mode & 0o044
    return Attributes(Access(mode, node.access.uid, node.access.gid), size, node.mtime_ns)


class Snapshot(Handle):
    def __init__(self, data: bytes) -> None:
        self._data = data

    async def read(self, offset: int, size: int) -> bytes:
        return self._data[offset : offset + size]


class Descriptor(Handle):
    """Reads a file in the cache directory, and frees `resources` when it is released."""

    def __init__(self, fd: int, resources: ExitStack, *, direct: bool) -> None:
        self.direct = direct
        self._fd = fd
        self._resources = resources

    async def read(self, offset: int, size: int) -> bytes:
        return os.pread(self._fd, size, offset)

    def release(self) -> None:
        self._resources.close()


class Derived(Entry):
    """Writing to one succeeds and changes nothing, so that a prefix can be copied over."""

    def __init__(self, library: Library, folder: Folder, name: str) -> None:
        self.library = library
        self.folder = folder
        self.name = name
        self.inode = derived_inode(folder, name)

    async def attributes(self) -> Attributes:
        return derived_attributes(self.folder, len(await self.content()))

    async def open(self, flags: int, caller: Caller) -> Handle:
        if not writes(flags):
            return await self.reader(caller)
        self.library.folders.copying(self.folder, caller.pid)
        return Handle()

    async def reader(self, caller: Caller) -> Handle:
        return Snapshot(await self.content())

    def overwrite(self, data: bytes) -> None:
        """Another file was renamed onto this one."""


class Report(Derived):
    async def attributes(self) -> Attributes:
        if self.name == names.TOKENS and (prefix := self.folder.prefix):
            await prefix.measure()
            return derived_attributes(self.folder, prefix.record.tokens_file_size)
        return await super().attributes()

    async def reader(self, caller: Caller) -> Handle:
        if self.name != names.STATUS:
            await self.folder.until_current(caller.pid)
        return await super().reader(caller)

    async def content(self) -> bytes:
        if (prefix := self.folder.prefix) is None:
            return b""
        if self.name == names.TOKENS:
            reading = await prefix.read()
            ids = reading.chain.tokens.tolist() if isinstance(reading, Reading) else []
            return "".join(f"{token}\n" for token in ids).encode()
        await prefix.measure()
        reports = self.library.reports
        return (
            as_json(reports.meta(prefix))
            if self.name == names.META
            else reports.status(self.folder)
        )


class StateFile(Derived):
    """Built when it is opened, in the cache directory and under the quota."""

    async def attributes(self) -> Attributes:
        size, prefix, built = 0, self.folder.prefix, self.folder.state_file
        if prefix and built and built[0] == prefix.extent:
            size = built[1]
        elif prefix:
            size = self.library.services.runner.state_file_size(prefix.record.tokens)
        return derived_attributes(self.folder, size)

    async def reader(self, caller: Caller) -> Handle:
        await self.folder.until_current(caller.pid)
        prefix = self.folder.live_prefix
        reading = await prefix.read() if prefix else None
        if not (prefix and prefix.ready and isinstance(reading, Reading)):
            raise refusal(errno.ENODATA)
        return await self._build(prefix, reading)

    async def _build(self, prefix: Prefix, reading: Reading) -> Handle:
        services, extent = self.library.services, prefix.extent
        with ExitStack() as resources:
            with services.store.in_use(prefix.record.claim.hold.keys):
                size = services.runner.state_file_size(len(reading.chain))
                resources.enter_context(services.store.reserve(size))
                file = resources.enter_context(services.store.disk.temporary())
                # The job must end before its file is removed. It is as short as one restore.
                with trio.CancelScope(shield=True):
                    await services.runner.run(Job(reading.chain, state_file=file.name))
            self.folder.state_file = extent, os.fstat(file.fileno()).st_size
            return Descriptor(file.fileno(), resources.pop_all(), direct=True)


class Control(Derived):
    async def attributes(self) -> Attributes:
        if self.name != names.OVERVIEW:
            return await super().attributes()
        # Too slow to build for every stat, and it names everyone's prefixes.
        blank = derived_attributes(self.folder, 0)
        return blank._replace(access=blank.access._replace(mode=stat.S_IFREG | 0o600))

    async def open(self, flags: int, caller: Caller) -> Handle:
        if self.name == names.QUOTA and writes(flags):
            return _QuotaWriter(self)
        return await super().open(flags, caller)

    async def content(self) -> bytes:
        library, reports = self.library, self.library.reports
        match self.name:
            case names.QUOTA:
                return f"{library.services.store.quota}\n".encode()
            case names.STATUS:
                return reports.status(self.folder)
            case names.OVERVIEW:
                requests = [a.job for a in library.conversations.answers if a.job and not a.done]
                return as_json(reports.overview(library.folders.all(), requests), indent=None)
        return as_json(reports.model() if self.name == names.MODEL else reports.stats())

    def overwrite(self, data: bytes, *, apply: bool = True) -> None:
        if self.name != names.QUOTA:
            return
        store = self.library.services.store
        try:
            quota = parse_size(read_text(data[:_MAX_QUOTA_TEXT], names.QUOTA))
            (store.set_quota if apply else store.check_quota)(quota)
        except KvfsError as error:
            self.folder.report(names.QUOTA, describe(error))
            raise
        self.folder.report(names.QUOTA, None)


class _QuotaWriter(Handle):
    """Checks at each write, whose errors the shell reports, and applies the whole at the close."""

    def __init__(self, quota: Control) -> None:
        self._quota = quota
        self._text = b""

    def write(self, offset: int, data: bytes) -> None:
        text, self._text = self._text + data, b""
        self._quota.overwrite(text, apply=False)
        self._text = text[:_MAX_QUOTA_TEXT]

    async def flush(self) -> None:
        text, self._text = self._text, b""
        if text:
            self._quota.overwrite(text)
