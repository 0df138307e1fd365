"""An answer that is still being generated. Reading it streams."""

import errno

from kvfs.chat.reply import Text
from kvfs.errors import Stopped
from kvfs.prefixes.entries.base import Attributes, Entry, Handle, Numbering, refusal, writes
from kvfs.prefixes.folder import Ask, Folder
from kvfs.processes import Caller


class PendingAnswer(Entry):
    def __init__(self, folder: Folder, ask: Ask) -> None:
        self.folder = folder
        self.ask = ask
        self.inode = Numbering.PENDING.inode(ask.serial)

    async def attributes(self) -> Attributes:
        return Attributes(self.ask.access, len(self.ask.text), self.ask.opened_ns)

    async def open(self, flags: int, caller: Caller) -> Handle:
        if writes(flags):
            self.cancel()
            raise refusal(errno.ESTALE)  # the kernel tries again, and creates an ordinary file
        return _Stream(self)

    async def content(self) -> bytes:
        raise refusal(errno.EBUSY)

    def cancel(self) -> None:
        self.folder.fail(self.ask, Stopped("it was interrupted"))


class _Stream(Handle):
    stream = True

    def __init__(self, pending: PendingAnswer) -> None:
        self._pending = pending
        self._ask = pending.ask
        self._interrupted = False
        self._ask.readers += 1

    async def read(self, offset: int, size: int) -> bytes:
        ask = self._ask
        if ask.answer.error:
            raise ask.answer.error
        while offset >= len(ask.text):
            count = ask.parts_read
            if not (parts := await ask.answer.parts_after(count)):
                break
            if count == ask.parts_read:  # unless another reader took them meanwhile
                ask.parts_read += len(parts)
                said = (p.text for p in parts if isinstance(p, Text) and p.kind == "content")
                ask.text += "".join(said).encode()
        return bytes(ask.text[offset : offset + size])

    def interrupted(self) -> None:
        self._interrupted = True

    def release(self) -> None:
        """A reader that merely has enough, like `head`, leaves the answer to be finished."""
        self._ask.readers -= 1
        if self._interrupted and not self._ask.readers:
            self._pending.cancel()
