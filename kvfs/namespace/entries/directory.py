"""A directory of the tree, with the daemon's names laid over the user's."""

import errno
import os
import stat
from collections.abc import Sequence

from kvfs import names
from kvfs.files.node import Access, Node
from kvfs.files.tree import Tree
from kvfs.namespace.copying import Act
from kvfs.namespace.entries.base import Directory, Entry, Handle, refusal
from kvfs.namespace.entries.chunks import ChunkDirectory
from kvfs.namespace.entries.derived import Derived
from kvfs.namespace.entries.handles import Writer
from kvfs.namespace.entries.overlay import Overlay
from kvfs.namespace.entries.pending import PendingAnswer
from kvfs.namespace.entries.stored import Stored, StoredFile
from kvfs.namespace.folder import Folder
from kvfs.namespace.folders import Folders
from kvfs.prefixes.source import go_together
from kvfs.processes import Caller


class TreeDirectory(Stored, Directory):
    def __init__(self, tree: Tree, folders: Folders, overlay: Overlay, node: Node) -> None:
        super().__init__(tree, folders, node)
        self._overlay = overlay

    @property
    def folder(self) -> Folder:
        return self.folders[self.node]

    def lookup(self, name: str, caller: Caller) -> Entry | None:
        if node := self.node.children.get(name):
            return self._stored(node)
        if len(os.fsencode(name)) > names.MAX_NAME_BYTES:
            raise refusal(errno.ENAMETOOLONG)
        return self._overlay.lookup(self.folder, name, caller)

    async def listing(self, caller: Caller) -> Sequence[str]:
        """The source comes last, so whoever copies or removes in this order meets no surprise."""
        folder, parts, children = self.folder, self.folder.parts, self.node.children
        derived: Sequence[str] = [names.CHUNKS] if folder.intake else []
        if folder.is_control or parts:
            derived = names.LISTED_IN_PREFIX if parts else names.LISTED_IN_CONTROL
        own = [name for name, node in children.items() if node not in parts]
        pending = [name for name in folder.asks if name not in children]
        return [*derived, *own, *pending, *(part.name for part in parts)]

    async def sync(self) -> None:
        """Of the mount point, it also finishes erasing what has been removed."""
        await (self.folders.finish_erasing() if self.node is self.tree.root else self.tree.commit())

    async def create(
        self, name: str, mode: int, flags: int, caller: Caller
    ) -> tuple[Entry, Handle]:
        if isinstance(derived := self._overlay.reserved(self.folder, name), Derived):
            return derived, await derived.open(os.O_WRONLY, caller)
        with self.tree.at_once():
            node = self._add(name, stat.S_IFREG | stat.S_IMODE(mode), caller)
            writer = Writer(self.tree, self.folders, node, b"", caller).created(flags)
            return self._stored(node), writer

    async def link(self, entry: Entry, name: str, caller: Caller) -> Entry:
        """Makes an independent copy, so that `cp -al` is a fork."""
        if isinstance(entry, StoredFile):
            entry.refuse_if_in_doubt(caller)
        tree, attributes, data = self.tree, await entry.attributes(), await entry.content()
        if isinstance(derived := self._overlay.reserved(self.folder, name), Derived):
            self.folders.hear(self.folder, Act.CREATE, name, caller.process)
            if derived.overwrite_with(data, caller).exists:
                await tree.commit()
            return derived
        with tree.at_once():
            node = self._add(name, attributes.access.mode, caller)
            tree.write(node, data)
            tree.set_mtime(node, attributes.mtime_ns)
            self._arrive(node, Act.CREATE, caller)
        if not isinstance(entry, Derived):  # which a fork is about to drop again
            await self._settle(node)
        return self._stored(node)

    async def symlink(self, name: str, target: bytes, caller: Caller) -> Entry:
        with self.tree.at_once():
            node = self._add(name, stat.S_IFLNK | 0o777, caller)
            self.tree.write(node, target)
            self._arrive(node, Act.CREATE, caller)
        await self._settle(node)
        return self._stored(node)

    async def mkdir(self, name: str, mode: int, caller: Caller) -> Entry:
        folders = self.folders
        if name == names.CHUNKS and self.node.exists and not self.folder.is_control:
            folders.hear(self.folder, Act.WRITE, name, caller.process)
            (chunks := self._overlay.chunks(self.folder)).open_intake()
            return chunks
        with self.tree.at_once():
            node = self._add(name, stat.S_IFDIR | stat.S_IMODE(mode), caller)
            folders.hear(folders[node], Act.MAKE, "", caller.process)
            if names.is_answer(name):
                self._arrive(node, Act.CREATE, caller)
        await self._settle(node)
        return self._stored(node)

    async def remove(self, name: str, caller: Caller) -> None:
        self._remove(self.existing(name, caller), name, caller)
        if name == names.MESSAGES and not self.folder.copy.going:
            self.folder.prefill_soon()  # of a system text that is left
        await self.tree.try_commit()  # removing is how a full disk gets emptied

    async def rename(self, name: str, target: Directory, new_name: str, caller: Caller) -> None:
        entry = self.existing(name, caller)
        if isinstance(entry, PendingAnswer):
            raise refusal(errno.EBUSY)
        if not (isinstance(entry, Stored) and isinstance(target, TreeDirectory)):
            raise refusal(errno.EXDEV)  # mv then copies and removes
        if entry.node.path == names.CONTROL:
            raise refusal(errno.EPERM)
        if isinstance(entry, StoredFile):
            entry.refuse_if_in_doubt(caller)
        await target.receive(entry.node, new_name, caller)

    async def receive(self, node: Node, name: str, caller: Caller) -> None:
        """Move a node here, in place of whatever has the name."""
        tree, reserved = self.tree, self._overlay.reserved(self.folder, name)
        with tree.at_once():
            tree.open.save_new(node)
            if stat.S_ISREG(node.access.mode) and isinstance(reserved, Derived):
                self.folders.hear(self.folder, Act.WRITE, name, caller.process)
                reserved.overwrite(node, caller)
            else:
                self._admit(name, node.access.mode, caller, moved=node)
                if replaced := self.node.children.get(name):
                    self._remove(self._stored(replaced), name, caller)
                tree.move(node, self.node, name)
                self._arrive(node, Act.WRITE, caller)
        await self._settle(node)

    def _stored(self, node: Node) -> Stored:
        if node.is_directory:
            return TreeDirectory(self.tree, self.folders, self._overlay, node)
        return StoredFile(self.tree, self.folders, node)

    def _admit(self, name: str, mode: int, caller: Caller, moved: Node | None = None) -> None:
        """Refuse a new name before anything has changed."""
        folder = self.folder
        if not self.node.exists:
            raise refusal(errno.ENOENT)
        if name == names.CHUNKS or self._overlay.reserved(folder, name):
            raise refusal(errno.EPERM)
        if stat.S_ISLNK(mode) and (name in names.SOURCES or names.answer_name(name)):
            raise refusal(errno.EPERM)
        if stat.S_ISREG(mode) and name in names.SOURCES:
            if folder.is_control:
                raise refusal(errno.EPERM)
            others = [part.name for part in folder.parts if part is not moved]
            if not go_together([*others, name]):
                cause = f"a prefix has one source: remove {' and '.join(others)} first"
                folder.set_problem(name, cause)
                raise refusal(errno.EEXIST)
        if stat.S_ISREG(mode):
            self.folders.admit(folder, name, caller.process)

    def _add(self, name: str, mode: int, caller: Caller) -> Node:
        self._admit(name, mode, caller)
        if name in self.node.children:
            raise refusal(errno.EEXIST)
        access = Access(mode, caller.uid, caller.gid)
        return self.tree.create(self.node, name, access)

    def _arrive(self, node: Node, act: Act, caller: Caller) -> None:
        """A file has come whole."""
        self.folders.written(node, caller.process, act, put=True)
        if stat.S_ISREG(node.access.mode):
            self.folders.inspect(self.folder, node.name, node, caller.process)

    async def _settle(self, node: Node) -> None:
        """Without waiting for a prefill, which would stall the directory."""
        if node in (folder := self.folder).parts:
            if not folder.copy.going:
                folder.prefill_soon()
            await folder.take_in()
        await self.tree.commit()

    def _remove(self, entry: Entry, name: str, caller: Caller) -> None:
        if isinstance(entry, TreeDirectory):
            if entry.folder.is_control:
                raise refusal(errno.EPERM)
            if entry.node.children or (entry.folder.intake and entry.folder.prefix is None):
                raise refusal(errno.ENOTEMPTY)
            self.tree.remove(entry.node)
        elif isinstance(entry, Stored):
            self.tree.remove(entry.node)
            self.folder.set_problem(name, None)
        elif isinstance(entry, PendingAnswer):
            entry.cancel()
        else:
            if isinstance(entry, ChunkDirectory):
                # `rm -r` must not fail on the chunks that a running prefill keeps adding.
                if entry.names(caller) and not self.folder.prefill:
                    raise refusal(errno.ENOTEMPTY)
                self.folder.close_intake()
            self.folders.hear(self.folder, Act.REMOVE, name, caller.process)
