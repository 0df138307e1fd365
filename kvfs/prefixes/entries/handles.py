"""Users' files while they are open, and what closing one sets off."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from kvfs.errors import BadInput, KvfsError, TooLarge, Unfinished, describe
from kvfs.files.tree import Node
from kvfs.prefixes import names
from kvfs.prefixes.copying import Act
from kvfs.prefixes.entries.base import Handle
from kvfs.prefixes.folder import Folder
from kvfs.prefixes.library import Library
from kvfs.prefixes.options_file import read_options
from kvfs.processes import Caller, has_open


class Reader(Handle):
    direct = False  # so that it can be mapped

    def __init__(self, library: Library, node: Node) -> None:
        self._library = library
        self._services = library.services
        self._node = node
        self._file = library.services.files.open(node, self)

    async def read(self, offset: int, size: int) -> bytes:
        return self._file.read(offset, size)

    def release(self) -> None:
        self._services.files.close(self._node, self)


class Writer(Reader):
    """The shell closes a copy of the descriptor before it writes, and one after each command.

    A child's close looks like the last one, and only a close can wait or fail. So each one that
    follows a write saves the file and acts on it, and its error is repeated at those after it.
    """

    direct = True

    def __init__(self, library: Library, node: Node, caller: Caller) -> None:
        super().__init__(library, node)
        self._file.writable.add(self)
        self._process = caller.process
        self._name: str | None = None  # under which it began to change the file
        self._old_text = b""
        self._ever_written = False
        self._written = False  # since the last close
        self._redirected = False
        self._owes_prefill = False
        self._error: Exception | None = None

    @classmethod
    def opening(cls, library: Library, node: Node, caller: Caller, flags: int) -> Self:
        writer = cls(library, node, caller)
        if flags & os.O_TRUNC:
            try:
                writer.truncate(0)
            except BaseException:
                writer.release()
                raise
            writer._ever_written = writer._written = False
        return writer

    @classmethod
    def creating(cls, library: Library, node: Node, caller: Caller, flags: int) -> Self:
        """`touch` and `>>` create a file too, but ask nothing until they write."""
        writer = cls(library, node, caller)
        if flags & os.O_APPEND:
            writer._file.write(writer, 0, b"")
        else:
            writer._file.truncate(writer, 0)
        if flags & (os.O_EXCL | os.O_TRUNC):
            writer._begin(Act.CREATE if flags & os.O_EXCL else Act.WRITE)
        return writer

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
        await self._services.tree.commit()

    async def flush(self) -> None:
        written, self._written = self._written, False
        self._redirected |= not self._ever_written
        if written:
            self._error = None
        try:
            await self._close(self._save() if written else self._folder, written)
        except (KvfsError, OSError) as error:
            if not (self._redirected and isinstance(error, Unfinished)):
                self._error = error
        if self._error:
            raise self._error

    def release(self) -> None:
        node, services = self._node, self._services
        unsaved, changed = self in self._file.unsaved, self in self._file.writers
        super().release()
        if folder := self._saved() if changed else self._folder:
            if folder.source is node and (unsaved or self._owes_prefill or self._written):
                services.spawn(folder.take_in)
                if not folder.copy.going:
                    folder.prefill_soon()
            folder.rest()
        if unsaved:
            services.spawn(services.try_commit)

    @property
    def _folder(self) -> Folder | None:
        return self._library.folders[self._node.parent] if self._node.parent else None

    @property
    def _is_cut_short(self) -> bool:
        """Whether a source holds only a beginning of its old text."""
        return len(self._file.data) < len(self._old_text) and self._old_text.startswith(
            self._file.data
        )

    @contextmanager
    def _changing(self) -> Iterator[None]:
        folder, node = self._folder, self._node
        # A file that was renamed onto an ask while this handle had it is that ask already.
        ask = folder.asks.get(names.answer_name(node.name) or "") if folder else None
        asked = ask and ask.file is node and self in self._file.writers
        begins = self._name is None and not asked
        if folder and begins:
            self._library.asks.admit(folder, node.name, self._process.pid)
        try:
            yield
        except TooLarge as error:
            if folder:
                folder.report(node.name, describe(error))
            raise
        self._ever_written = self._written = True
        self._services.tree.set_mtime(node)
        if begins:
            self._begin(Act.WRITE)
        elif folder:
            self._library.folders.hear(folder, Act.GO_ON, "", self._process)

    def _begin(self, act: Act) -> None:
        self._name = self._node.name
        if folder := self._folder:
            self._library.folders.written(self._node, self._process, act)
            if folder.source is self._node and not (folder.copy.going or folder.intake):
                folder.problems.clear()

    def _save(self) -> Folder | None:
        unsaved = self in self._file.unsaved
        self._services.files.save(self._node, self)
        if unsaved and (folder := self._folder):
            self._library.folders.inspect(folder, self._name or "", self._node, self._process)
        return self._saved()

    def _saved(self) -> Folder | None:
        if (folder := self._folder) is None:
            return None
        if self._is_cut_short:
            folder.linger()
        return self._library.folders.changed(folder.directory, self._node.name)

    async def _close(self, folder: Folder | None, written: bool) -> None:
        node, services = self._node, self._services
        copied = folder is not None and folder.copy.includes(self._process.pid)
        if folder and folder.source is node and (prefix := folder.live_prefix):
            joins = prefix.prefill and self not in self._file.unsaved
            if copied:
                services.spawn(folder.take_in)
            elif written or self._owes_prefill or joins:
                self._owes_prefill = self._is_retyping()
                if not self._owes_prefill:
                    return await self._prefill(folder)
        # Asks go on when the disk is full, and are stored later.
        await (services.try_commit() if names.answer_name(node.name) else services.tree.commit())
        if folder and written and node.name == names.OPTIONS and not copied:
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
            await self._services.tree.commit()
        except OSError as error:
            prefix.record.error = describe(error)
            raise
        await prefix.fill()

    def _check_options(self, folder: Folder) -> None:
        folder.report(names.OPTIONS, None)
        try:
            read_options(bytes(self._file.data))
        except BadInput as error:
            folder.report(names.OPTIONS, describe(error))
            raise
