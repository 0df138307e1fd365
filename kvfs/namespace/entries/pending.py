"""An answer that is still being generated. Reading it streams.

Its size is 0 until it is whole, which tells most programs to read until the end. The kernel and
a few programs take that for an empty file, and never read. Those that are known are made to wait
for the true size, and the others see its time move and fail when they close it.
"""

import errno
import os
import time

from kvfs.chat.reply import Text
from kvfs.errors import Failed
from kvfs.namespace.ask import Ask
from kvfs.namespace.copying import TOOLS, Act
from kvfs.namespace.docket import Docket
from kvfs.namespace.entries.base import Attributes, Entry, Handle, Numbering, refusal, writes
from kvfs.namespace.folder import Folder
from kvfs.namespace.folders import Folders
from kvfs.namespace.pairs import Author
from kvfs.processes import Caller


class PendingAnswer(Entry):
    grows = True

    def __init__(self, folders: Folders, docket: Docket, folder: Folder, ask: Ask) -> None:
        self.folders, self.docket = folders, docket
        self.folder = folder
        self.ask = ask
        self.inode = Numbering.PENDING.inode(ask.serial)

    def is_hidden_from(self, caller: Caller) -> bool:
        """A copier that has brought the ask may be about to create its answer."""
        ask, pid = self.ask, caller.process.pid
        author = self.folder.pairs.author_of(ask.name)
        expected = self.folder.copy.going and author == Author(pid, exclusive=True)
        return not ask.judged.is_set() and (expected or ask.makes_way_for == pid)

    async def attributes(self) -> Attributes:
        now = time.time_ns()
        return Attributes(self.ask.access, len(self.ask.whole or b""), now, now)

    async def until_sized(self, caller: Caller) -> None:
        own_copy = self.folder.copy.going and not self.ask.judged.is_set()
        if caller.process.name in TOOLS and not own_copy:
            await self.ask.answer.wait()

    async def open(self, flags: int, caller: Caller) -> Handle:
        if not writes(flags):
            self.folders.hear(self.folder, Act.WAIT, "", caller.process)
            return _Stream(self)
        if not self.ask.judged.is_set():
            self.ask.makes_way_for = caller.process.pid
        elif flags & os.O_TRUNC:
            self.cancel()
        else:
            raise refusal(errno.EBUSY)
        raise refusal(errno.ESTALE)  # the kernel tries again, and creates an ordinary file

    async def content(self) -> bytes:
        raise refusal(errno.EBUSY)

    def cancel(self) -> None:
        self.docket.fail(self.folder, self.ask, "it was interrupted")


class _Stream(Handle):
    stream = True

    def __init__(self, pending: PendingAnswer) -> None:
        self._pending = pending
        self._ask = pending.ask
        self._read = False
        self._interrupted = False
        self._ask.readers += 1

    async def read(self, offset: int, size: int) -> bytes:
        ask, self._read = self._ask, True
        if ask.answer.error:
            raise ask.answer.error
        while offset >= len(ask.text):
            count = ask.parts_read
            if not (parts := await ask.answer.parts_after(count)):
                return (ask.whole or b"")[offset : offset + size]
            if count == ask.parts_read:  # unless another reader took them meanwhile
                ask.parts_read += len(parts)
                said = (p.text for p in parts if isinstance(p, Text) and p.kind == "content")
                ask.text += "".join(said).encode() if ask.streams else b""
        return bytes(ask.text[offset : offset + size])

    async def flush(self) -> None:
        if not self._read and self._ask.whole != b"":
            raise Failed("the answer was taken for empty")

    def interrupted(self) -> None:
        self._interrupted = True

    def release(self) -> None:
        """A reader that merely has enough, like `head`, leaves the answer to be finished."""
        self._ask.readers -= 1
        if self._interrupted and not self._ask.readers:
            self._pending.cancel()
