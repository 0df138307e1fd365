"""The files that the daemon shows beside the user's."""

import errno
import os
import secrets
import stat
from contextlib import ExitStack

from kvfs.files.tree import Access, Node
from kvfs.prefixes import names
from kvfs.prefixes.copying import Act
from kvfs.prefixes.entries.base import Attributes, Entry, Handle, Numbering, refusal, writes
from kvfs.prefixes.folder import Folder
from kvfs.prefixes.library import Library
from kvfs.prefixes.open_files import OpenFile
from kvfs.prefixes.prompts import Reading
from kvfs.prefixes.reports import as_json
from kvfs.processes import Caller

_NAMES = (*dict.fromkeys((*names.IN_PREFIX, *names.IN_CONTROL)),)  # at most 10: see Numbering


def derived_inode(folder: Folder, name: str) -> int:
    return Numbering.DERIVED.inode(folder.directory.id) + _NAMES.index(name)


def derived_attributes(folder: Folder, size: int) -> Attributes:
    """A prefix's files are as private as its source, which they would give away."""
    node = folder.prefix.source if folder.prefix else folder.directory
    access = Access(stat.S_IFREG | 0o600 | node.access.mode & 0o044, *node.access[1:])
    return Attributes(access, size, node.mtime_ns, node.ctime_ns)


async def until_current(library: Library, folder: Folder, name: str, caller: Caller) -> None:
    library.folders.hear(folder, Act.WAIT, name, caller.process)
    await folder.until_current(caller.process.pid)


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
        self.library.folders.hear(self.folder, Act.WRITE, self.name, caller.process)
        return Overwriter(self, caller, appends=bool(flags & os.O_APPEND))

    async def reader(self, caller: Caller) -> Handle:
        return Snapshot(await self.content())

    def overwrite(self, node: Node, caller: Caller) -> None:
        """Take a file that was meant to replace this one."""
        self.library.folders.inspect(self.folder, self.name, node, caller.process)
        self.folder.displaced.take(node, self.name)

    def overwrite_with(self, data: bytes, caller: Caller) -> Node:
        directory, tree = self.folder.directory, self.library.services.tree
        if not directory.exists:
            raise refusal(errno.ENOENT)
        access = derived_attributes(self.folder, 0).access._replace(uid=caller.uid)
        node = tree.create(directory, f".{secrets.token_hex(8)}", access)
        tree.write(node, data)
        self.overwrite(node, caller)
        return node


class Overwriter(Handle):
    """Collects what is written in place of one of the daemon's files."""

    def __init__(self, file: Derived, caller: Caller, *, appends: bool = False) -> None:
        self._appends = appends
        self._file = file
        self._caller = caller
        self._written = OpenFile(b"")
        self._kept: Node | None = None

    def write(self, offset: int, data: bytes) -> None:
        self._written.write(self, len(self._written.data) if self._appends else offset, data)

    def truncate(self, size: int) -> None:
        if self._written.data:
            self._written.truncate(self, size)

    async def flush(self) -> None:
        tree, data = self._file.library.services.tree, bytes(self._written.data)
        if self._written.unsaved:
            self._written.unsaved.clear()
            if self._kept and self._kept.exists:
                tree.write(self._kept, data)
            else:
                self._kept = self._file.overwrite_with(data, self._caller)
        if self._kept and self._kept.exists:
            await tree.commit()


class Report(Derived):
    async def attributes(self) -> Attributes:
        if (prefix := self.folder.prefix) is None or self.name == names.STATUS:
            return await super().attributes()
        if self.name == names.TOKENS:
            await prefix.measure()
            return derived_attributes(self.folder, prefix.record.tokens_file_size)
        # It changes with every use. So rsync sends it, and it can vouch for the other files.
        plain, used = await super().attributes(), int(prefix.record.claim.hold.used * 1e9)
        times = max(plain.mtime_ns, used), max(plain.ctime_ns, used)
        # A seal could confirm a guess at a text, so it is as private as each file that it seals.
        mode = plain.access.mode
        for name, file in self.folder.directory.children.items():
            if name == names.OPTIONS or names.is_answer(name) or names.answer_name(name):
                mode &= file.access.mode | ~0o044
        return Attributes(plain.access._replace(mode=mode), plain.size, *times)

    async def reader(self, caller: Caller) -> Handle:
        if self.name != names.STATUS:
            await until_current(self.library, self.folder, self.name, caller)
        return await super().reader(caller)

    async def content(self) -> bytes:
        prefix, reports = self.folder.prefix, self.library.reports
        if prefix and self.name == names.TOKENS:
            reading = await prefix.read()
            ids = reading.chain.tokens.tolist() if isinstance(reading, Reading) else []
            return ("%d\n" * len(ids) % tuple(ids)).encode()  # twice as fast as a join
        if prefix:
            await prefix.measure()
        if self.name == names.STATUS:
            return reports.status(self.folder)
        return as_json(reports.meta(prefix)) if prefix else b""


class CopiedReport(Derived):
    """A report as the tool that has just overwritten it sees it. rclone checks what it wrote."""

    def __init__(self, library: Library, folder: Folder, name: str, data: bytes) -> None:
        super().__init__(library, folder, name)
        self.inode = Numbering.COPIED.inode(self.inode)
        self._data = data

    async def content(self) -> bytes:
        return self._data


class SourcelessStatus(Report):
    """Tells an ask's writer that there is no source. There the name is still the user's to take."""

    async def open(self, flags: int, caller: Caller) -> Handle:
        if writes(flags) and self.folder.prefix is None:
            self.library.folders.hear(self.folder, Act.REMOVE, self.name, caller.process)
            raise refusal(errno.ESTALE)  # the kernel tries again, and creates an ordinary file
        return await super().open(flags, caller)
