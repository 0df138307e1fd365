"""The files that the daemon shows beside the user's."""

import errno
import os
import secrets
import stat
from contextlib import ExitStack
from typing import NamedTuple, NoReturn

import trio

from kvfs import names
from kvfs.files.node import Access, Node
from kvfs.files.open_files import OpenFile
from kvfs.files.tree import Tree
from kvfs.models.prompts import Reading
from kvfs.namespace.copying import Act
from kvfs.namespace.entries.base import Attributes, Entry, Handle, Numbering, refusal, writes
from kvfs.namespace.folder import Folder
from kvfs.namespace.folders import Folders
from kvfs.namespace.reports import Reports, as_json
from kvfs.processes import Caller

_IN_PREFIX = (*names.IN_PREFIX, names.TEXT)


def derived_inode(folder: Folder, name: str) -> int:
    among = names.IN_CONTROL if name in names.IN_CONTROL and folder.is_control else _IN_PREFIX
    return Numbering.DERIVED.inode(folder.directory.id) + among.index(name)  # under 9


def derived_attributes(folder: Folder, size: int) -> Attributes:
    """A prefix's files are as private as its source, which they would give away."""
    nodes = folder.prefix.parts if folder.prefix else [folder.directory]
    node = max(nodes, key=lambda one: one.mtime_ns)
    shared = nodes[0].access.mode & nodes[-1].access.mode
    access = Access(stat.S_IFREG | 0o600 | shared & 0o044, *nodes[-1].access[1:])
    return Attributes(access, size, node.mtime_ns, node.ctime_ns)


class Place(NamedTuple):
    """The directory that one of the daemon's entries is in."""

    tree: Tree
    folders: Folders
    folder: Folder

    def hear(self, act: Act, name: str, caller: Caller) -> None:
        self.folders.hear(self.folder, act, name, caller.process)

    async def until_current(self, name: str, caller: Caller) -> None:
        self.hear(Act.WAIT, name, caller)
        await self.folder.until_current(caller.process.pid)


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
        return await trio.to_thread.run_sync(os.pread, self._fd, size, offset)

    def release(self) -> None:
        self._resources.close()


class Derived(Entry):
    """Writing to one succeeds and leaves it as it is, so that a prefix can be copied over."""

    def __init__(self, place: Place, name: str) -> None:
        self.place, self.tree, self.folder = place, place.tree, place.folder
        self.name = name
        self.inode = derived_inode(place.folder, name)

    async def attributes(self) -> Attributes:
        return derived_attributes(self.folder, len(await self.content()))

    async def open(self, flags: int, caller: Caller) -> Handle:
        if not writes(flags):
            return await self.reader(caller)
        self.place.hear(Act.WRITE, self.name, caller)
        return Overwriter(self, caller, appends=bool(flags & os.O_APPEND))

    async def reader(self, caller: Caller) -> Handle:
        return Snapshot(await self.content())

    def make_way(self, caller: Caller) -> NoReturn:
        """For a name that is still the user's to take."""
        self.place.hear(Act.REMOVE, self.name, caller)
        raise refusal(errno.ESTALE)  # the kernel tries again, and creates an ordinary file

    def overwrite(self, node: Node, caller: Caller) -> None:
        """Take a file that was meant to replace this one."""
        self.place.folders.inspect(self.folder, self.name, node, caller.process)
        self.folder.displaced.take(node, self.name)

    def overwrite_with(self, data: bytes, caller: Caller) -> Node:
        directory, tree = self.folder.directory, self.tree
        if not directory.exists:
            raise refusal(errno.ENOENT)
        access = derived_attributes(self.folder, 0).access._replace(uid=caller.uid)
        with tree.at_once():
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
        tree, data = self._file.tree, bytes(self._written.data)
        if self._written.unsaved:
            self._written.unsaved.clear()
            if self._kept and self._kept.exists:
                tree.write(self._kept, data)
            else:
                self._kept = self._file.overwrite_with(data, self._caller)
        if self._kept and self._kept.exists:
            await tree.commit()


class Report(Derived):
    def __init__(self, place: Place, name: str, reports: Reports) -> None:
        super().__init__(place, name)
        self.reports = reports

    async def attributes(self) -> Attributes:
        if (prefix := self.folder.prefix) is None or self.name == names.STATUS:
            return await super().attributes()
        if self.name == names.TOKENS:
            await prefix.view.measure()
            return derived_attributes(self.folder, prefix.view.record.tokens_file_size)
        # It changes with every use. So rsync sends it, and it can vouch for the other files.
        plain, used = await super().attributes(), int(prefix.view.claim.used * 1e9)
        times = max(plain.mtime_ns, used), max(plain.ctime_ns, used)
        # A seal could confirm a guess at a text, so it is as private as each file that it seals.
        mode = plain.access.mode
        for name, file in self.folder.directory.children.items():
            if names.is_options(name) or names.is_answer(name) or names.answer_name(name):
                mode &= file.access.mode | ~0o044
        return Attributes(plain.access._replace(mode=mode), plain.size, *times)

    async def reader(self, caller: Caller) -> Handle:
        if self.name != names.STATUS:
            await self.place.until_current(self.name, caller)
        return await super().reader(caller)

    async def content(self) -> bytes:
        prefix, reports = self.folder.prefix, self.reports
        if prefix and self.name == names.TOKENS:
            reading = await prefix.view.read()
            ids = reading.chain.tokens.tolist() if isinstance(reading, Reading) else []
            return ("%d\n" * len(ids) % tuple(ids)).encode()  # twice as fast as a join
        if prefix:
            await prefix.view.measure()
        if self.name == names.STATUS:
            return reports.status(self.folder)
        return as_json(reports.meta(prefix)) if prefix else b""


class CopiedReport(Derived):
    """A report as the tool that has just overwritten it sees it. rclone checks what it wrote."""

    def __init__(self, place: Place, name: str, data: bytes) -> None:
        super().__init__(place, name)
        self.inode = Numbering.COPIED.inode(self.inode)
        self._data = data

    async def content(self) -> bytes:
        return self._data


class SourcelessStatus(Report):
    """Tells an ask's writer that there is no source. There the name is still the user's to take."""

    async def open(self, flags: int, caller: Caller) -> Handle:
        if writes(flags) and self.folder.prefix is None:
            self.make_way(caller)
        return await super().open(flags, caller)
