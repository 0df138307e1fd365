"""The content of files that are open for writing. The tree gets it when they are closed."""

from dataclasses import dataclass

from kvfs.errors import TooLarge
from kvfs.files.tree import Node, Tree
from kvfs.prefixes.names import MAX_FILE_BYTES
from kvfs.sizes import format_size


@dataclass(eq=False)
class Draft:
    data: bytearray
    writers: int = 0
    dirty: bool = False

    def resize(self, size: int) -> None:
        if size > MAX_FILE_BYTES:
            raise TooLarge(f"a file may hold at most {format_size(MAX_FILE_BYTES)}")
        del self.data[size:]
        self.data.extend(bytes(size - len(self.data)))
        self.dirty = True


class Drafts:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._open: dict[Node, Draft] = {}

    def get(self, node: Node) -> Draft | None:
        return self._open.get(node)

    def content(self, node: Node) -> bytes:
        draft = self._open.get(node)
        return bytes(draft.data) if draft else self._tree.read(node)

    def open(self, node: Node) -> Draft:
        if node not in self._open:
            self._open[node] = Draft(bytearray(self._tree.read(node)))
        self._open[node].writers += 1
        return self._open[node]

    def save(self, node: Node) -> None:
        if (draft := self._open.get(node)) and draft.dirty:
            self._tree.write(node, bytes(draft.data))
            draft.dirty = False

    def close(self, node: Node) -> None:
        self.save(node)
        self._open[node].writers -= 1
        if not self._open[node].writers:
            del self._open[node]
