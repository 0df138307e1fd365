"""The content of files that are open. All handles of one share it, and a close saves it."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import trio

from kvfs.errors import TooLarge
from kvfs.files.database import digest
from kvfs.files.node import Node
from kvfs.names import MAX_FILE_BYTES
from kvfs.sizes import format_size

if TYPE_CHECKING:
    from kvfs.files.tree import Tree


@dataclass(eq=False)
class OpenFile:
    data: bytes | bytearray
    last_write: float = 0.0
    # Each of these sets of handles lies within the one before.
    handles: set[object] = field(default_factory=set)
    writable: set[object] = field(default_factory=set)
    writers: set[object] = field(default_factory=set)  # they have made or changed the file
    rewriters: set[object] = field(default_factory=set)  # they have done more than append
    # The writers whose changes the tree does not have yet.
    unsaved: set[object] = field(default_factory=set)

    def read(self, offset: int, size: int) -> bytes:
        return bytes(self.data[offset : offset + size])

    def write(self, handle: object, offset: int, data: bytes) -> None:
        rewrites = offset < len(self.data)
        end = offset + len(data)
        self._resized(handle, max(len(self.data), end))[offset:end] = data
        if rewrites:
            self.rewriters.add(handle)

    def truncate(self, handle: object, size: int) -> None:
        self._resized(handle, size)
        self.rewriters.add(handle)

    def _resized(self, handle: object, size: int) -> bytearray:
        if size > MAX_FILE_BYTES:
            raise TooLarge(f"a file may hold at most {format_size(MAX_FILE_BYTES)}")
        if not isinstance(self.data, bytearray):
            self.data = bytearray(memoryview(self.data)[:size])
        del self.data[size:]
        self.data.extend(bytes(size - len(self.data)))
        self.last_write = trio.current_time()
        self.writers.add(handle)
        self.unsaved.add(handle)
        return self.data


class OpenFiles:
    def __init__(self, tree: "Tree") -> None:
        self._tree = tree
        self._open: dict[Node, OpenFile] = {}

    def __getitem__(self, node: Node | None) -> OpenFile:
        """For a file that is not open, one with no handles."""
        return self._open.get(node, _CLOSED) if node else _CLOSED

    def content(self, node: Node) -> bytes:
        """What a reader would get."""
        return bytes(self._open[node].data) if node in self._open else self._tree.read(node)

    def digest(self, node: Node) -> bytes:
        """Of what a reader would get."""
        return digest(self[node].data) if self[node].writers else node.digest

    async def fetch(self, node: Node) -> bytes:
        """The same for a file that may be large, or not at hand."""
        stored = b"" if node in self._open else await self._tree.fetch(node)
        return bytes(self._open[node].data) if node in self._open else stored

    def add(self, node: Node, handle: object, content: bytes) -> OpenFile:
        """`content` is what `fetch` has just returned."""
        if node not in self._open:
            self._open[node] = OpenFile(content)
        self._open[node].handles.add(handle)
        return self._open[node]

    def save(self, node: Node, handle: object) -> None:
        """Unless another handle is half way through a rewrite, which a crash must not find."""
        file = self[node]
        if handle in file.unsaved:
            file.unsaved.remove(handle)
            if not file.unsaved & file.rewriters:
                self._store(node, file)

    def save_new(self, node: Node) -> None:
        """A file that has no content to lose is stored as far as it has been written."""
        if self[node].unsaved and not node.size:
            self._store(node, self[node])

    def close(self, node: Node, handle: object) -> None:
        file = self._open[node]
        with self._tree.at_once():
            self.save(node, handle)
            if handle in file.writable:
                self._tree.tell_of(node)
            for handles in file.handles, file.writable, file.writers, file.rewriters:
                handles.discard(handle)
            if not file.handles:
                del self._open[node]

    def _store(self, node: Node, file: OpenFile) -> None:
        file.data = bytes(file.data)
        self._tree.write(node, file.data)


_CLOSED = OpenFile(b"")
