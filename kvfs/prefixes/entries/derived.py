"""The files that the daemon shows beside the user's."""

import os
import secrets
import stat
from contextlib import ExitStack

from kvfs.files.tree import Access, Node
from kvfs.prefixes import names
from kvfs.prefixes.drafts import Draft
from kvfs.prefixes.entries.base import Attributes, Entry, Handle, Numbering, writes
from kvfs.prefixes.folder import Folder
from kvfs.prefixes.library import Library
from kvfs.prefixes.prompts import Reading
from kvfs.prefixes.reports import as_json
from kvfs.processes import Caller

_NAMES = (*names.IN_PREFIX, *names.IN_CONTROL)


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

    def __init__(self, fd: int, resources: ExitStack) -> None:
        self._fd = fd
        self._resources = resources

    async def read(self, offset: int, size: int) -> bytes:
        return os.pread(self._fd, size, offset)

    def release(self) -> None:
        self._resources.close()


class Derived(Entry):
    """Writing to one succeeds and leaves it as it is, so that a prefix can be copied over."""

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
        return _Overwriter(self, caller)

    async def reader(self, caller: Caller) -> Handle:
        return Snapshot(await self.content())

    def overwrite(self, node: Node) -> None:
        """Take a file that was meant to replace this one."""
        self.folder.displaced.take(node, self.name)

    def overwrite_with(self, data: bytes, caller: Caller) -> None:
        directory, tree = self.folder.directory, self.library.services.tree
        if data and directory.exists:
            access = derived_attributes(self.folder, 0).access._replace(uid=caller.uid)
            node = tree.create(directory, f".{self.name}.{secrets.token_hex(8)}", access)
            tree.write(node, data)
            self.overwrite(node)


class _Overwriter(Handle):
    def __init__(self, file: Derived, caller: Caller) -> None:
        self._file = file
        self._caller = caller
        self._draft = Draft(bytearray())

    def write(self, offset: int, data: bytes) -> None:
        self._draft.resize(len(self._draft.data) + len(data))
        self._draft.data[-len(data) :] = data

    async def flush(self) -> None:
        data, self._draft = bytes(self._draft.data), Draft(bytearray())
        self._file.overwrite_with(data, self._caller)
        await self._file.library.services.tree.commit()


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
