"""Users' own files."""

import errno

from kvfs import names
from kvfs.files.node import Node
from kvfs.files.tree import Change, Tree
from kvfs.namespace.ask import Ask
from kvfs.namespace.copying import Act
from kvfs.namespace.entries.base import (
    Attributes,
    Entry,
    Handle,
    Numbering,
    Setting,
    refusal,
    writes,
)
from kvfs.namespace.entries.handles import Reader, Writer
from kvfs.namespace.folders import Folders
from kvfs.processes import Caller

# The daemon replaces or rewrites files of these names, so the kernel must ask each time.
_VOLATILE = {*names.IN_PREFIX, *names.SOURCES}


class Stored(Entry):
    """A file, symbolic link or directory in the tree."""

    def __init__(self, tree: Tree, folders: Folders, node: Node) -> None:
        self.tree, self.folders = tree, folders
        self.node = node
        self.inode = Numbering.STORED.inode(node.id)

    async def attributes(self) -> Attributes:
        node, file = self.node, self.tree.open[self.node]
        keep = node.is_directory or not (node.name in _VOLATILE or names.is_answer(node.name))
        size = len(file.data) if file.handles else node.size
        return Attributes(
            node.access, size, node.mtime_ns, node.ctime_ns, int(node.exists), keep, keep
        )

    async def change(self, change: Setting, caller: Caller) -> None:
        folders, node, tree = self.folders, self.node, self.tree
        folder = folders[node.parent] if node.parent else None
        access = change.applied(node.access)
        if access == node.access and change.mtime_ns is None:
            return
        if access != node.access:
            tree.set_access(node, access)
            if folder and node in folder.parts:  # whose mode the chunks directory follows
                tree.tell(Change(folder.directory, names.CHUNKS, None, relinked=True))
        if change.mtime_ns is not None:
            if node.is_directory and change.mtime_ns < node.mtime_ns:
                folders.hear(folders[node], Act.BACKDATE, "", caller.process)
            elif folder and change.mtime_ns < node.mtime_ns:
                folders.hear(folder, Act.BACKDATE, node.name, caller.process)
            tree.set_mtime(node, change.mtime_ns)
            if folder and node in folder.parts and not folder.copy.includes(caller.process.pid):
                # Touching a source recomputes what is missing. `touch` waits in its close.
                folder.prefill_soon(unattended=not tree.open[node].writable)
        # A writer's close commits. Every copy dates its directories, which can wait a second.
        if not (tree.open[node].writable or node.is_directory):
            await tree.commit()


class StoredFile(Stored):
    def __init__(self, tree: Tree, folders: Folders, node: Node) -> None:
        super().__init__(tree, folders, node)
        self._name = node.name

    async def open(self, flags: int, caller: Caller) -> Handle:
        if not writes(flags) and (ask := self._ask_in_doubt(caller)):
            await ask.judged.wait()
        self._refuse_if_stale()
        content = await self.tree.open.fetch(self.node)
        self._refuse_if_stale()
        if not writes(flags):
            return Reader(self.tree, self.node, content)
        return Writer(self.tree, self.folders, self.node, content, caller).opened(flags)

    async def content(self) -> bytes:
        return await self.tree.open.fetch(self.node)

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
        folder, name = self.folders[node.parent], node.name
        self.folders.hear(folder, Act.WAIT, name, caller.process)
        return folder.asks.get(name) if folder.directory.children.get(name) is node else None

    def _refuse_if_stale(self) -> None:
        """The kernel may still know a file by the name that it was removed or set aside from."""
        node = self.node
        if not node.exists or (node.name != self._name and node.name.endswith(names.ASIDE)):
            raise refusal(errno.ESTALE)  # it then looks the name up again
