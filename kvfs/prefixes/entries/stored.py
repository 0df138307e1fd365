"""Users' own files, and what closing one sets off."""

import errno
import os

from kvfs.errors import BadInput, TooLarge, describe
from kvfs.files.tree import Node
from kvfs.prefixes import names
from kvfs.prefixes.asks import read_options
from kvfs.prefixes.entries.base import Attributes, Change, Entry, Handle, Numbering, refusal, writes
from kvfs.prefixes.folder import Folder
from kvfs.prefixes.library import Library
from kvfs.processes import Caller

# The daemon replaces or rewrites files of these names, so the kernel must ask each time.
_VOLATILE = {*names.IN_PREFIX, *names.SOURCES}


class Stored(Entry):
    """A file, symbolic link or directory in the tree."""

    def __init__(self, library: Library, node: Node) -> None:
        self.library = library
        self.node = node
        self.inode = Numbering.STORED.inode(node.id)

    async def attributes(self) -> Attributes:
        node, draft = self.node, self.library.drafts.get(self.node)
        keep = node.is_directory or not (node.name in _VOLATILE or names.is_answer(node.name))
        size = len(draft.data) if draft else node.size
        return Attributes(node.access, size, node.mtime_ns, int(node.exists), keep, keep)

    async def change(self, change: Change, caller: Caller) -> None:
        library, node, tree = self.library, self.node, self.library.services.tree
        library.folders.stir(caller.pid)
        folder = library.folders[node.parent] if node.parent else None
        if (access := change.applied(node.access)) != node.access:
            tree.set_access(node, access)
            if folder and folder.source is node:  # whose mode the chunks directory follows
                library.services.announce(folder.directory, names.CHUNKS)
        if change.mtime_ns is not None:
            tree.set_mtime(node, change.mtime_ns)
            if folder and folder.source is node and not folder.visitors.is_copier(caller.pid):
                # Touching a source recomputes what is missing. `touch` waits in its close.
                folder.prefill_soon(unattended=not folder.source_writers)
        if not library.drafts.get(node):
            await tree.commit()


class StoredFile(Stored):
    async def open(self, flags: int, caller: Caller) -> Handle:
        if not self.node.exists:
            raise refusal(errno.ESTALE)  # the kernel then looks the name up again
        if not writes(flags):
            return Reader(self.library, self.node)
        writer = Writer(self.library, self.node, caller, copied=False)
        if flags & os.O_TRUNC:
            writer.empty()
        return writer

    async def content(self) -> bytes:
        return self.library.drafts.content(self.node)


class Reader(Handle):
    direct = False  # so that it can be mapped

    def __init__(self, library: Library, node: Node) -> None:
        self._library = library
        self._node = node
        # Held here, so that the file stays readable if it is removed.
        self._text = node.digest, library.services.tree.read(node)

    async def read(self, offset: int, size: int) -> bytes:
        node = self._node
        if draft := self._library.drafts.get(node):
            return bytes(draft.data[offset : offset + size])
        if self._text[0] != node.digest and node.exists:
            self._text = node.digest, self._library.services.tree.read(node)
        return self._text[1][offset : offset + size]


class Writer(Handle):
    """The shell closes a copy of the descriptor before it writes, and one after each command.

    So a flush acts only on what was written since the last one, and the rest waits for the
    release. `copied` marks a file that arrives with a copied prefix, and sets off nothing.
    """

    def __init__(self, library: Library, node: Node, caller: Caller, *, copied: bool) -> None:
        assert node.parent is not None
        self._library = library
        self._node = node
        self._pid = caller.pid
        self._written = False
        self._emptied = False
        self._opened_in = folder = library.folders[node.parent]
        self._copied = copied = copied or folder.visitors.brought_answer(node.name, caller.pid)
        self._draft = library.drafts.open(node)
        try:
            self._ask = None if copied else library.asks.open(folder, node.name, node.access)
        except BaseException:
            library.drafts.close(node)
            raise
        self._on_source = folder.source is node
        folder.source_writers += self._on_source
        if self._on_source and not (copied or folder.intake):
            folder.problems.clear()

    def empty(self) -> None:
        self.truncate(0)
        self._written, self._emptied = False, True

    async def read(self, offset: int, size: int) -> bytes:
        return bytes(self._draft.data[offset : offset + size])

    def write(self, offset: int, data: bytes) -> None:
        self.truncate(max(len(self._draft.data), offset + len(data)))
        self._draft.data[offset : offset + len(data)] = data
        self._opened_in.note_writer(self._node.name, self._pid)

    def truncate(self, size: int) -> None:
        try:
            self._draft.resize(size)
        except TooLarge as error:
            self._opened_in.report(self._node.name, describe(error))
            raise
        self._written, self._emptied = True, False
        self._library.services.tree.set_mtime(self._node)
        self._library.folders.stir(self._pid)

    async def sync(self) -> None:
        self._save()
        await self._library.services.tree.commit()

    async def flush(self) -> None:
        written, self._written = self._written, False
        folder = self._save() if written else self._folder()
        if folder and folder.source is self._node and not self._copied:
            prefix = folder.live_prefix
            if written or (prefix and prefix.prefill and not self._emptied):
                return await self._prefill(folder)
        # Asks go on when the disk is full, and are stored later.
        services = self._library.services
        await (services.try_commit() if self._ask else services.tree.commit())
        if folder and written and self._node.name == names.OPTIONS and not self._copied:
            self._check_options(folder)
        return None

    def release(self) -> None:
        library, unflushed = self._library, self._written or self._emptied
        folder = self._save()
        library.drafts.close(self._node)
        self._opened_in.source_writers -= self._on_source
        if self._ask:
            library.asks.start(self._opened_in, self._ask, self._node)
        if folder and folder.source is self._node:
            if self._copied:
                library.services.spawn(folder.take_in)
            elif unflushed:
                folder.prefill_soon()
            folder.rest()
        if unflushed:
            library.services.spawn(library.services.try_commit)

    def _folder(self) -> Folder | None:
        return self._library.folders[self._node.parent] if self._node.parent else None

    def _save(self) -> Folder | None:
        self._library.drafts.save(self._node)
        return self._library.folders.changed(self._node.parent) if self._node.parent else None

    async def _prefill(self, folder: Folder) -> None:
        prefix = folder.live_prefix
        assert prefix is not None
        await prefix.measure()
        try:
            await self._library.services.tree.commit()
        except OSError as error:
            prefix.record.error = describe(error)
            raise
        await folder.end_copy()
        await prefix.fill()

    def _check_options(self, folder: Folder) -> None:
        folder.report(names.OPTIONS, None)
        try:
            read_options(self._library.drafts.content(self._node))
        except BadInput as error:
            folder.report(names.OPTIONS, describe(error))
            raise
