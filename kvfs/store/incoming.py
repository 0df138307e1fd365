"""Adopting a blob that comes from outside, by a copy into the mount or from the remote."""

import os
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import BinaryIO

import trio
import xxhash

from kvfs.errors import BadBlob
from kvfs.sizes import MIB
from kvfs.store.blob import CHECKSUM_FROM, Bytes, Head, head_is_complete, parse_head
from kvfs.store.holds import Hold
from kvfs.store.keys import Fingerprint, Label
from kvfs.store.store import Store

# Says why a model's state is not wanted, if it is not.
Judge = Callable[[Fingerprint], Awaitable[str | None]]

_WORTH_A_THREAD = 2 * MIB


class Incoming:
    """Takes a blob's bytes in order. Those of a blob that is present are only checked.

    What is fed waits in memory, so call `drain` after each piece.
    """

    def __init__(self, store: Store, judge: Judge, name: str, hold: Hold) -> None:
        self.head: Head | None = None
        self._store, self._judge, self._name, self._hold = store, judge, name, hold
        self._start = bytearray()
        self._size = self._drained = 0
        self._checksum = xxhash.xxh3_64()
        self._pieces: list[Bytes] = []
        self._draining = trio.Lock()
        self._judged = self._closed = False
        self._objection: str | None = None
        self._file: BinaryIO | None = None
        self._resources = ExitStack()

    @property
    def complete(self) -> bool:
        return self.head is not None and self._size >= self.head.size

    def feed(self, data: Bytes) -> None:
        if self.head is None:
            self._start += data
            if not head_is_complete(self._start):
                return
            self.head = parse_head(data := self._start)
        self._checksum.update(memoryview(data)[0 if self._size else CHECKSUM_FROM :])
        self._size += len(data)
        if self._size > self.head.size:
            raise BadBlob(f"too long: more than {self.head.size} bytes")
        self._pieces.append(data)

    async def drain(self) -> None:
        async with self._draining:
            if self.head and not self._judged:
                await self._admit(self.head)
            size = sum(map(len, self._pieces))
            if size < (1 if self.complete else _WORTH_A_THREAD):
                return
            pieces, self._pieces = self._pieces, []
            if self._file:
                # Bit by bit, since the size in the head is not to be trusted before the checksum.
                self._resources.enter_context(self._store.reserve(size))
                # A descriptor of its own, since `close` may come meanwhile.
                with open(os.dup(self._file.fileno()), "ab") as file:
                    await trio.to_thread.run_sync(self._write, file, pieces)
            self._drained += size

    def finish(self) -> Head:
        head = self.head or parse_head(self._start)
        head.verify(self._size, self._checksum.intdigest())
        if self._objection or self._drained < self._size:
            raise BadBlob(self._objection or "its copy was interrupted")
        if self._file is not None and self._store.lacks(head.label.key):
            self._store.disk.publish(self._file, head.label.key)
            self.close()
            self._store.register(head.fingerprint, head.label, head.size)
        return head

    def close(self) -> None:
        self._file, self._closed = None, True
        self._resources.close()

    def _write(self, file: BinaryIO, pieces: list[Bytes]) -> None:
        file.writelines(pieces)
        self._store.disk.flush(file)

    async def _admit(self, head: Head) -> None:
        """Start storing the blob if it may be wanted. `finish` says why it was not."""
        store, key = self._store, head.label.key
        self._objection = await self._judge(head.fingerprint) or misnaming(head.label, self._name)
        self._judged = True
        if self._objection or self._closed:
            return
        self._hold.add([key])
        if key not in store.index:
            if key in store.lethal:
                raise BadBlob("suspect: llama.cpp died while it was restoring this state")
            self._file = self._resources.enter_context(store.disk.temporary())


def misnaming(label: Label, name: str) -> str | None:
    """Why a blob may not have a name, if it may not."""
    return None if label.name == name else f"misnamed: it holds {label.name}"
