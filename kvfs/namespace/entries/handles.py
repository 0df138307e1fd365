"""Users' files while they are open, and what closing one sets off."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from kvfs import names
from kvfs.errors import BadInput, KvfsError, TooLarge, Unfinished, describe
from kvfs.files.node import Node
from kvfs.files.tree import Tree
from kvfs.namespace.copying import Act
from kvfs.namespace.entries.base import Handle
from kvfs.namespace.folder import Folder
from kvfs.namespace.folders import Folders
from kvfs.prefixes.options_file import read_options
from kvfs.processes import Caller, has_open


class Reader(Handle):
    direct = False  # so that it can be mapped

    def __init__(self, tree: Tree, node: Node, content: bytes) -> None:
        self._tree, self._node = tree, node
        self._file = tree.open.add(node, self, content)

    async def read(self, offset: int, size: int) -> bytes:
        return self._file.read(offset, size)

    def release(self) -> None:
        self._tree.open.close(self._node, self)


class Writer(Reader):
    """The shell closes a copy of the descriptor before it writes, and one after each command.

    A child's close looks like the last one, and only a close can wait or fail. So each one that
    follows a write saves the file and acts on it, and its error is repeated at those after it.
    """

    direct = True

    def __init__(
        self, tree: Tree, folders: Folders, node: Node, content: bytes, caller: Caller
    ) -> None:
        super().__init__(tree, node, content)
        self._folders = folders
        self._file.writable.add(self)
        self._process = caller.process
        self._name: str | None = None  # under which it began to change the file
        self._old_text = b""
        self._ever_written = False
        self._written = False  # since the last close
        self._redirected = False
        self._owes_prefill = False
        self._error: Exception | None = None

    def opened(self, flags: int) -> Self:
        if flags & os.O_TRUNC:
            try:
                self.truncate(0)
            except BaseException:
                self.release()
                raise
            self._ever_written = self._written = False
        return self

    def created(self, flags: int) -> Self:
        """`touch` and `>>` create a file too, but ask nothing until they write."""
        if flags & os.O_APPEND:
            self._file.write(self, 0, b"")
        else:
            self._file.truncate(self, 0)
        if flags & (os.O_EXCL | os.O_TRUNC):
            self._begin(Act.CREATE if flags & os.O_EXCL else Act.WRITE)
        return self

    def write(self, offset: int, data: bytes) -> None:
        with self._changing():
            self._file.write(self, offset, data)

    def truncate(self, size: int) -> None:
        with self._changing():
            if size < len(self._file.data) and self._node.name in names.SOURCES:
                self._old_text = self._old_text or bytes(self._file.data)
            self._file.truncate(self, size)

    async def sync(self) -> None:
        self._save()
        await self._tree.commit()

    async def flush(self) -> None:
        written, self._written = self._written, False
        self._redirected |= not self._ever_written
        if written:
            self._error = None
        try:
            if written:
                self._save()
            await self._close(written)
        except (KvfsError, OSError) as error:
            if not (self._redirected and isinstance(error, Unfinished)):
                self._error = error
        if self._error:
            raise self._error

    def release(self) -> None:
        owed = self in self._file.unsaved or self._owes_prefill or self._written
        self._save()
        super().release()
        if owed and (folder := self._folder) and self._node in folder.parts:
            self._folders.take_in_soon(folder)
            if not folder.copy.going:
                folder.prefill_soon()

    @property
    def _folder(self) -> Folder | None:
        return self._folders[self._node.parent] if self._node.parent else None

    @property
    def _is_cut_short(self) -> bool:
        """Whether a source holds only a beginning of its old text."""
        text, old = self._file.data, self._old_text
        return len(text) < len(old) and old.startswith(text)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        folder, node = self._folder, self._node
        # A file that was renamed onto an ask while this handle had it is that ask already.
        ask = folder.asks.get(names.answer_name(node.name) or "") if folder else None
        asked = ask and ask.file is node and self in self._file.writers
        begins = self._name is None and not asked
        if folder and begins:
            self._folders.admit(folder, node.name, self._process)
        try:
            yield
        except TooLarge as error:
            if folder:
                folder.set_problem(node.name, describe(error))
            raise
        self._ever_written = self._written = True
        self._tree.set_mtime(node)
        if begins:
            self._begin(Act.WRITE)
        elif folder:
            self._folders.hear(folder, Act.GO_ON, "", self._process)

    def _begin(self, act: Act) -> None:
        self._name = self._node.name
        if folder := self._folder:
            self._folders.written(self._node, self._process, act)
            if self._node in folder.parts and not (folder.copy.going or folder.intake):
                folder.problems.clear()

    def _save(self) -> None:
        if self not in self._file.unsaved:
            return
        with self._tree.at_once():
            self._tree.open.save(self._node, self)
            if folder := self._folder:
                self._folders.inspect(folder, self._name or "", self._node, self._process)
                if self._is_cut_short:
                    folder.linger()

    async def _close(self, written: bool) -> None:
        node, tree, folder = self._node, self._tree, self._folder
        copied = folder is not None and folder.copy.includes(self._process.pid)
        if folder and node in folder.parts:
            running = folder.prefill and not folder.prefill.stopped
            joins = running and self not in self._file.unsaved
            if copied:
                self._folders.take_in_soon(folder)
            elif written or self._owes_prefill or joins:
                self._owes_prefill = self._is_retyping()
                if not self._owes_prefill:
                    return await self._prefill(folder)
        # Asks go on when the disk is full, and are stored later.
        await (tree.try_commit() if names.answer_name(node.name) else tree.commit())
        if folder and written and names.is_options(node.name) and not copied:
            self._check_options(folder)
        return None

    def _is_retyping(self) -> bool:
        """Whether a shell has so far only repeated the old text, and will close the file again.

        A prefill of each part would replay tokens for checkpoints that nobody wants.
        """
        repeats = self._redirected and self._is_cut_short
        return repeats and has_open(self._process.pid, self._node.path)

    async def _prefill(self, folder: Folder) -> None:
        prefix = folder.live_prefix
        assert prefix is not None
        await folder.take_in()
        try:
            await self._tree.commit()
        except OSError as error:
            prefix.view.record.error = describe(error)
            raise
        if not prefix.unknown_model:  # it may be a copy, which that must not fail
            await folder.fill(prefix.view)

    def _check_options(self, folder: Folder) -> None:
        folder.set_problem(name := self._node.name, None)
        try:
            read_options({name: bytes(self._file.data)})
        except BadInput as error:
            folder.set_problem(name, describe(error))
            raise
