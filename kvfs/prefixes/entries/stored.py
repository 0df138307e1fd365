"""Users' own files."""

import errno

from kvfs.files.tree import Node
from kvfs.prefixes import names
from kvfs.prefixes.answers import Ask
from kvfs.prefixes.copying import Act
from kvfs.prefixes.entries.base import Attributes, Change, Entry, Handle, Numbering, refusal, writes
from kvfs.prefixes.entries.handles import Reader, Writer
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
        node, file = self.node, self.library.services.files[self.node]
        keep = node.is_directory or not (node.name in _VOLATILE or names.is_answer(node.name))
        size = len(file.data) if file.handles else node.size
        return Attributes(
            node.access, size, node.mtime_ns, node.ctime_ns, int(node.exists), keep, keep
        )

    async def change(self, change: Change, caller: Caller) -> None:
        library, node, tree = self.library, self.node, self.library.services.tree
        folder = library.folders[node.parent] if node.parent else None
        access = change.applied(node.access)
        if access == node.access and change.mtime_ns is None:
            return
        if access != node.access:
            tree.set_access(node, access)
            if folder and folder.source is node:  # whose mode the chunks directory follows
                library.services.announce(folder.directory, names.CHUNKS)
        if change.mtime_ns is not None:
            if node.is_directory and change.mtime_ns < node.mtime_ns:
                library.folders.hear(library.folders[node], Act.BACKDATE, "", caller.process)
            elif folder and change.mtime_ns < node.mtime_ns:
                library.folders.hear(folder, Act.BACKDATE, node.name, caller.process)
            tree.set_mtime(node, change.mtime_ns)
            if folder and folder.source is node and not folder.copy.includes(caller.process.pid):
                # Touching a source recomputes what is missing. `touch` waits in its close.
                folder.prefill_soon(unattended=not folder.is_being_edited)
        # A writer's close commits. Every copy dates its directories, which can wait a second.
        if not (library.services.files[node].writable or node.is_directory):
            await tree.commit()


class StoredFile(Stored):
    def __init__(self, library: Library, node: Node) -> None:
        super().__init__(library, node)
        self._name = node.name

    async def open(self, flags: int, caller: Caller) -> Handle:
        if not writes(flags) and (ask := self._ask_in_doubt(caller)):
            await ask.judged.wait()
        self._refuse_if_stale()
        if not writes(flags):
            return Reader(self.library, self.node)
        return Writer.opening(self.library, self.node, caller, flags)

    async def content(self) -> bytes:
        return self.library.services.files.content(self.node)

    def refuse_if_in_doubt(self, caller: Caller) -> None:
        """An answer that may be an earlier ask's must not get away under another name."""
        if self._ask_in_doubt(caller):
            raise refusal(errno.EBUSY)
        self._refuse_if_stale()

    def _ask_in_doubt(self, caller: Caller) -> Ask | None:
        """The ask that has yet to keep or replace this answer, which a caller wants."""
        node = self.node
        if node.parent is None or not names.is_answer(node.name):
            return None
        folder, name = self.library.folders[node.parent], node.name
        self.library.folders.hear(folder, Act.WAIT, name, caller.process)
        return folder.asks.get(name) if folder.directory.children.get(name) is node else None

    def _refuse_if_stale(self) -> None:
        """The kernel may still know a file by the name that it was removed or set aside from."""
        node = self.node
        if not node.exists or (node.name != self._name and node.name.endswith(names.ASIDE)):
            raise refusal(errno.ESTALE)  # it then looks the name up again
