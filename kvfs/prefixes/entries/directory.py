"""A directory of the tree, with the daemon's names laid over the user's."""

import errno
import os
import stat
from collections.abc import Sequence

from kvfs.errors import Stopped
from kvfs.files.tree import Access, Node
from kvfs.prefixes import names
from kvfs.prefixes.copying import TOOLS, Act
from kvfs.prefixes.entries.base import Directory, Entry, Handle, refusal
from kvfs.prefixes.entries.chunks import ChunkDirectory
from kvfs.prefixes.entries.control import Control
from kvfs.prefixes.entries.derived import CopiedReport, Derived, Report, SourcelessStatus
from kvfs.prefixes.entries.handles import Writer
from kvfs.prefixes.entries.pending import PendingAnswer
from kvfs.prefixes.entries.state_file import StateFile
from kvfs.prefixes.entries.stored import Stored, StoredFile
from kvfs.prefixes.folder import Folder
from kvfs.prefixes.library import Library
from kvfs.processes import Caller


def root(library: Library) -> "TreeDirectory":
    return TreeDirectory(library, library.services.tree.root)


class TreeDirectory(Stored, Directory):
    @property
    def folder(self) -> Folder:
        return self.library.folders[self.node]

    def lookup(self, name: str, caller: Caller) -> Entry | None:
        if node := self.node.children.get(name):
            return self._stored(node)
        if len(os.fsencode(name)) > names.MAX_NAME_BYTES:
            raise refusal(errno.ENAMETOOLONG)
        folder = self.folder
        if ask := folder.asks.get(name):
            pending = PendingAnswer(self.library, folder, ask)
            return None if pending.is_hidden_from(caller) else pending
        entry = self._derived(name)
        if entry is None and name == names.STATUS and folder.sourceless_asks:
            entry = SourcelessStatus(self.library, folder, name)
        if entry is None or not folder.copy.hides_anything:
            return entry
        pid, program = caller.process
        if folder.copy.hides(name, pid):
            return None
        checks = isinstance(entry, Report) and program in TOOLS and folder.copy.includes(pid)
        if checks and (data := folder.displaced.latest(name)) is not None:
            return CopiedReport(self.library, folder, name, data)
        return entry

    async def listing(self, caller: Caller) -> Sequence[str]:
        """The source comes last, so whoever copies or removes in this order meets no surprise."""
        folder, source, children = self.folder, self.folder.source, self.node.children
        derived: Sequence[str] = [names.CHUNKS] if folder.intake else []
        if folder.is_control or source:
            derived = names.LISTED_IN_PREFIX if source else names.LISTED_IN_CONTROL
        own = [name for name, node in children.items() if node is not source]
        pending = [name for name in folder.asks if name not in children]
        return [*derived, *own, *pending, *([source.name] if source else [])]

    async def sync(self) -> None:
        """Of the mount point, it also finishes erasing what has been removed."""
        tree = self.library.services.tree
        if self.node is not tree.root:
            return await tree.commit()
        self.library.folders.stop_lingering()
        return await tree.scrub()

    async def create(
        self, name: str, mode: int, flags: int, caller: Caller
    ) -> tuple[Entry, Handle]:
        if isinstance(derived := self._derived(name), Derived):
            return derived, await derived.open(os.O_WRONLY, caller)
        node = self._add(name, stat.S_IFREG | stat.S_IMODE(mode), caller)
        writer = Writer.creating(self.library, node, caller, flags)
        self.library.folders.changed(self.node, name)
        return StoredFile(self.library, node), writer

    async def link(self, entry: Entry, name: str, caller: Caller) -> Entry:
        """Makes an independent copy, so that `cp -al` is a fork."""
        if isinstance(entry, StoredFile):
            entry.refuse_if_in_doubt(caller)
        attributes, data = await entry.attributes(), await entry.content()
        tree = self.library.services.tree
        if isinstance(derived := self._derived(name), Derived):
            self.library.folders.hear(self.folder, Act.CREATE, name, caller.process)
            if derived.overwrite_with(data, caller).exists:
                await tree.commit()
            return derived
        node = self._add(name, attributes.access.mode, caller)
        tree.write(node, data)
        tree.set_mtime(node, attributes.mtime_ns)
        await self._arrived(node, Act.CREATE, caller)
        if not isinstance(entry, Derived):  # which a fork is about to drop again
            await tree.commit()
        return StoredFile(self.library, node)

    async def symlink(self, name: str, target: bytes, caller: Caller) -> Entry:
        node = self._add(name, stat.S_IFLNK | 0o777, caller)
        self.library.services.tree.write(node, target)
        await self._arrived(node, Act.CREATE, caller)
        await self.library.services.tree.commit()
        return StoredFile(self.library, node)

    async def mkdir(self, name: str, mode: int, caller: Caller) -> Entry:
        folders = self.library.folders
        if name == names.CHUNKS and self.node.exists and not self.folder.is_control:
            folders.hear(self.folder, Act.WRITE, name, caller.process)
            self.folder.open_intake()
            return ChunkDirectory(self.library, self.folder)
        node = self._add(name, stat.S_IFDIR | stat.S_IMODE(mode), caller)
        folders.hear(folders[node], Act.MAKE, "", caller.process)
        self.library.asks.displace(self.folder, name)
        folders.changed(self.node, name)
        await self.library.services.tree.commit()
        return TreeDirectory(self.library, node)

    async def remove(self, name: str, caller: Caller) -> None:
        self._remove(self.existing(name, caller), name, caller)
        self.library.folders.changed(self.node, name)
        await self.library.services.try_commit()  # removing is how a full disk gets emptied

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
        library, services, origin, old_name = (
            self.library,
            self.library.services,
            node.parent,
            node.name,
        )
        assert origin is not None
        services.files.save_new(node)
        if stat.S_ISREG(node.access.mode) and isinstance(derived := self._derived(name), Derived):
            library.folders.hear(self.folder, Act.WRITE, name, caller.process)
            derived.overwrite(node, caller)
            library.folders.changed(origin, old_name)
            return await services.tree.commit()
        self._admit(name, node.access.mode, caller, moved=node)
        if replaced := self.node.children.get(name):
            self._remove(self._stored(replaced), name, caller)
        services.tree.move(node, self.node, name)
        services.announce(self.node, name)  # its new name may not be one to remember
        for prefix in library.folders.prefixes_in(node):
            prefix.share()  # it may have left /auto
            library.conversations.placed(prefix)
        await self._arrived(node, Act.WRITE, caller, left=(origin, old_name))
        return await services.tree.commit()

    def _stored(self, node: Node) -> Stored:
        return (TreeDirectory if node.is_directory else StoredFile)(self.library, node)

    def _derived(self, name: str) -> Derived | ChunkDirectory | None:
        folder = self.folder
        if name in names.IN_CONTROL and folder.is_control:
            return Control(self.library, folder, name)
        if name == names.CHUNKS and (folder.prefix or folder.intake):
            return ChunkDirectory(self.library, folder)
        if name in names.REPORTS and folder.prefix:
            return Report(self.library, folder, name)
        if name == names.STATE and folder.prefix:
            return StateFile(self.library, folder, name)
        return None

    def _admit(self, name: str, mode: int, caller: Caller, moved: Node | None = None) -> None:
        """Refuse a new name before anything has changed."""
        folder, source = self.folder, self.folder.source
        if not self.node.exists:
            raise refusal(errno.ENOENT)
        if self.library.services.stopping:
            raise Stopped("kvfs is stopping")
        if name == names.CHUNKS or self._derived(name):
            raise refusal(errno.EPERM)
        if stat.S_ISLNK(mode) and (name in names.SOURCES or names.answer_name(name)):
            raise refusal(errno.EPERM)
        if stat.S_ISREG(mode) and name in names.SOURCES:
            if folder.is_control:
                raise refusal(errno.EPERM)
            if source and source is not moved and source.name != name:
                folder.report(name, f"a prefix has one source: remove {source.name} first")
                raise refusal(errno.EEXIST)
        if stat.S_ISREG(mode):
            self.library.asks.admit(folder, name, caller.process.pid)

    def _add(self, name: str, mode: int, caller: Caller) -> Node:
        self._admit(name, mode, caller)
        if name in self.node.children:
            raise refusal(errno.EEXIST)
        access = Access(mode, caller.uid, caller.gid)
        return self.library.services.tree.create(self.node, name, access)

    async def _arrived(
        self, node: Node, act: Act, caller: Caller, left: tuple[Node, str] | None = None
    ) -> None:
        """Act on a file that came whole, without waiting: that would stall the directory."""
        folders, folder, name = self.library.folders, self.folder, node.name
        folders.written(node, caller.process, act, put=True)
        if left:
            folders.changed(*left)
        folders.changed(self.node, name)
        if stat.S_ISREG(node.access.mode):
            folders.inspect(folder, name, node, caller.process)
        if folder.source is node:
            if not folder.copy.going:
                folder.prefill_soon()
            await folder.take_in()

    def _remove(self, entry: Entry, name: str, caller: Caller) -> None:
        folders = self.library.folders
        if isinstance(entry, TreeDirectory):
            if entry.folder.is_control:
                raise refusal(errno.EPERM)
            if entry.node.children or (entry.folder.intake and entry.folder.prefix is None):
                raise refusal(errno.ENOTEMPTY)
            folders.remove(entry.node)
        elif isinstance(entry, Stored):
            self.library.services.tree.remove(entry.node)
            self.folder.report(name, None)
        elif isinstance(entry, PendingAnswer):
            entry.cancel()
        else:
            if isinstance(entry, ChunkDirectory):
                # `rm -r` must not fail on the chunks that a running prefill keeps adding.
                prefix, left = self.folder.prefix, entry.names(caller)
                if left and not (prefix and prefix.prefill):
                    raise refusal(errno.ENOTEMPTY)
                self.folder.close_intake()
            folders.hear(self.folder, Act.REMOVE, name, caller.process)
