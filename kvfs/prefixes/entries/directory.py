"""A directory of the tree, with the daemon's names laid over the user's."""

import errno
import os
import stat
from collections.abc import Sequence

from kvfs.errors import Stopped
from kvfs.files.tree import Access, Node
from kvfs.prefixes import names
from kvfs.prefixes.entries.base import Directory, Entry, Handle, refusal
from kvfs.prefixes.entries.chunks import ChunkDirectory
from kvfs.prefixes.entries.control import Control
from kvfs.prefixes.entries.derived import Derived, Report
from kvfs.prefixes.entries.pending import PendingAnswer
from kvfs.prefixes.entries.state_file import StateFile
from kvfs.prefixes.entries.stored import Stored, StoredFile, Writer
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
            return PendingAnswer(folder, ask)
        return None if folder.visitors.hides(name, caller.pid) else self._derived(name)

    async def listing(self, caller: Caller) -> Sequence[str]:
        """The source comes last, so whoever copies or removes in this order meets no surprise."""
        folder, source = self.folder, self.folder.source
        derived: Sequence[str] = [names.CHUNKS] if folder.intake else []
        if folder.is_control or source:
            derived = names.LISTED_IN_PREFIX if source else names.LISTED_IN_CONTROL
        own = [name for name, node in self.node.children.items() if node is not source]
        return [*derived, *own, *folder.asks, *([source.name] if source else [])]

    async def create(
        self, name: str, mode: int, flags: int, caller: Caller
    ) -> tuple[Entry, Handle]:
        copied = bool(flags & os.O_EXCL) and self._notice_copier(name, caller)
        if derived := self._overwritten(name, caller):
            return derived, await derived.open(os.O_WRONLY, caller)
        self._admit(name, stat.S_IFREG, copied=copied)
        node = self._add(name, stat.S_IFREG | stat.S_IMODE(mode), caller)
        self.library.folders.changed(self.node)
        writer = Writer(self.library, node, caller, copied=copied)
        writer.empty()
        return StoredFile(self.library, node), writer

    async def link(self, entry: Entry, name: str, caller: Caller) -> Entry:
        """Makes an independent copy, so that `cp -al` is a fork."""
        attributes, data = await entry.attributes(), await entry.content()
        copied = self._notice_copier(name, caller)
        if derived := self._overwritten(name, caller):
            if not isinstance(entry, Derived):
                derived.overwrite_with(data, caller)
            return derived
        self._admit(name, attributes.access.mode, copied=copied)
        tree, node = self.library.services.tree, self._add(name, attributes.access.mode, caller)
        tree.write(node, data)
        tree.set_mtime(node, attributes.mtime_ns)
        await self._arrived(node, copied=copied)
        return StoredFile(self.library, node)

    async def symlink(self, name: str, target: bytes, caller: Caller) -> Entry:
        self._admit(name, stat.S_IFLNK)
        node = self._add(name, stat.S_IFLNK | 0o777, caller)
        self.library.services.tree.write(node, target)
        await self._arrived(node)
        return StoredFile(self.library, node)

    async def mkdir(self, name: str, mode: int, caller: Caller) -> Entry:
        if name == names.CHUNKS and self.node.exists and not self.folder.is_control:
            self.library.folders.copying(self.folder, caller.pid)
            self.folder.visitors.made(name, caller.pid)
            self.folder.open_intake()
            return ChunkDirectory(self.library, self.folder)
        self._admit(name, stat.S_IFDIR)
        node = self._add(name, stat.S_IFDIR | stat.S_IMODE(mode), caller)
        self.library.folders[node].visitors.maker = caller.pid
        await self._arrived(node)
        return TreeDirectory(self.library, node)

    async def remove(self, name: str, caller: Caller) -> None:
        self._remove(self.existing(name, caller), name, caller)
        await self.library.services.try_commit()  # removing is how a full disk gets emptied

    async def rename(self, name: str, target: Directory, new_name: str, caller: Caller) -> None:
        entry = self.existing(name, caller)
        if isinstance(entry, PendingAnswer):
            raise refusal(errno.EBUSY)
        if not (isinstance(entry, Stored) and isinstance(target, TreeDirectory)):
            raise refusal(errno.EXDEV)  # mv then copies and removes
        if entry.node.path == names.CONTROL:
            raise refusal(errno.EPERM)
        await target.receive(entry.node, new_name, caller)

    async def receive(self, node: Node, name: str, caller: Caller) -> None:
        """Move a node here, in place of whatever has the name."""
        library, tree, origin = self.library, self.library.services.tree, node.parent
        assert origin is not None
        if stat.S_ISREG(node.access.mode) and (derived := self._overwritten(name, caller)):
            library.drafts.save(node)
            derived.overwrite(node)
            library.folders.changed(origin)
            return await tree.commit()
        visitors = self.folder.visitors
        copied = visitors.is_copier(caller.pid) or visitors.brought_answer(name, caller.pid)
        self.folder.note_writer(name, caller.pid)
        self._admit(name, node.access.mode, copied=copied, moved=node)
        if replaced := self.lookup(name, caller):
            self._remove(replaced, name, caller, refresh=False)
        library.drafts.save(node)
        tree.move(node, self.node, name)
        library.services.announce(self.node, name)  # its new name may not be one to remember
        if origin is not self.node:
            library.folders.changed(origin)
        for prefix in library.folders.prefixes_in(node):
            prefix.share()  # it may have left /auto
            library.conversations.placed(prefix)
        return await self._arrived(node, copied=copied)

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

    def _notice_copier(self, name: str, caller: Caller) -> bool:
        """Whether a process that is making a name that must not exist yet is copying a prefix."""
        folder, visitors = self.folder, self.folder.visitors
        meaningful = name in names.SOURCES or names.answer_name(name)
        if (visitors.maker == caller.pid and meaningful) or visitors.is_makers_fork(caller.pid):
            self.library.folders.copying(folder, caller.pid)
        if not visitors.is_copier(caller.pid):
            return False
        if name in names.SOURCES and visitors.copier_sees is None:
            arrived = folder.intake.arrivals if folder.intake else {}
            visitors.copier_sees = {f"{names.CHUNKS}/{arrival}" for arrival in arrived}
            visitors.copier_sees |= {names.CHUNKS} if folder.intake else set()
            visitors.copier_sees |= self.node.children.keys() & set(names.REPORTS)
        return True

    def _overwritten(self, name: str, caller: Caller) -> Derived | None:
        """The daemon's file that a new file of this name turns into. Only copiers make one."""
        derived = self._derived(name)
        if isinstance(derived, Derived) or name in names.REPORTS:
            self.library.folders.copying(self.folder, caller.pid)
            self.folder.visitors.made(name, caller.pid)
        return derived if isinstance(derived, Derived) else None

    def _admit(
        self, name: str, mode: int, *, copied: bool = False, moved: Node | None = None
    ) -> None:
        """Refuse a new name before anything has changed."""
        folder, source = self.folder, self.folder.source
        if not self.node.exists:
            raise refusal(errno.ENOENT)
        if self.library.services.stopping:
            raise Stopped("kvfs is stopping")
        if name == names.CHUNKS or self._derived(name):
            raise refusal(errno.EPERM)
        if not stat.S_ISDIR(mode) and name in names.SOURCES:
            if stat.S_ISLNK(mode) or folder.is_control:
                raise refusal(errno.EPERM)
            if source and source is not moved and source.name != name:
                folder.report(name, f"a prefix has one source: remove {source.name} first")
                raise refusal(errno.EEXIST)
        if stat.S_ISREG(mode) and not copied:
            self.library.asks.admit(folder, name)

    def _add(self, name: str, mode: int, caller: Caller) -> Node:
        if name in self.node.children or name in self.folder.asks:
            raise refusal(errno.EEXIST)
        self.library.folders.stir(caller.pid)
        access = Access(mode, caller.uid, caller.gid)
        return self.library.services.tree.create(self.node, name, access)

    async def _arrived(self, node: Node, *, copied: bool = False) -> None:
        """Act on a file that came whole, without waiting: that would stall the directory."""
        library, folder = self.library, self.library.folders.changed(self.node)
        if folder.source is node:
            if not copied:
                folder.prefill_soon()
            await (folder.take_in() if copied else folder.end_copy())
        elif stat.S_ISREG(node.access.mode) and not copied:
            ask = library.asks.open(folder, node.name, node.access)
            if ask is not None:
                library.asks.start(folder, ask, node)
        await library.services.tree.commit()

    def _remove(self, entry: Entry, name: str, caller: Caller, *, refresh: bool = True) -> None:
        folders = self.library.folders
        if isinstance(entry, TreeDirectory):
            if entry.folder.is_control:
                raise refusal(errno.EPERM)
            intake = entry.folder.intake if entry.folder.prefix is None else None
            if entry.node.children or entry.folder.asks or intake:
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
            self.folder.visitors.remove(name, caller.pid)
        if refresh:
            folders.changed(self.node)
