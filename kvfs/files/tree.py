"""The tree of users' files. Changes apply at once in memory, and `commit` makes them durable."""

import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import trio

from kvfs.files.database import Changes, Content, Database, Marks, Row, digest
from kvfs.sizes import KIB

ROOT_ID = 1
_WORTH_KEEPING = 256 * KIB  # a smaller file is written whole when it is appended to
Note = Callable[[], bytes]


class Access(NamedTuple):
    """`mode` includes the file type."""

    mode: int
    uid: int
    gid: int


@dataclass(eq=False, slots=True)
class Node:
    id: int
    name: str
    access: Access
    mtime_ns: int
    ctime_ns: int
    size: int = 0
    digest: bytes = digest(b"")
    # What the daemon has attached to a file. Writing to the file voids its receipt.
    receipt: bytes = b""
    remark: str = ""
    parent: "Node | None" = field(default=None, repr=False)
    children: dict[str, "Node"] = field(default_factory=dict, repr=False)
    # The content, while the database does not have it: not yet committed, or removed.
    unsaved: Content | None = field(default=None, repr=False)

    @property
    def is_directory(self) -> bool:
        return stat.S_ISDIR(self.access.mode)

    @property
    def exists(self) -> bool:
        return self.parent is not None or self.id == ROOT_ID

    @property
    def path(self) -> str:
        names, node = [], self
        while node.parent is not None:
            names.append(node.name)
            node = node.parent
        return "/".join(reversed(names))

    @property
    def readers(self) -> int:
        """Its group's and others' read bits, less those that a directory above it shuts out."""
        bits, node = self.access.mode & 0o044, self.parent
        while node is not None:
            bits, node = bits & node.access.mode << 2, node.parent
        return bits

    def walk(self) -> Iterator["Node"]:
        pending = [self]
        while pending:
            yield (node := pending.pop())
            pending.extend(node.children.values())


class Tree:
    """If a commit fails its changes stay pending, and the next commit tries them again."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._changed: set[Node] = set()
        self._notes: dict[Node, Note] = {}
        self._committing = trio.Lock()
        self._scrubbed = False
        database.prepare()
        rows, marks = database.rows(), {marks.node: marks for marks in database.marks()}
        nodes = {row.id: _node(row, marks.get(row.id)) for row in rows}
        for row in rows:
            if row.id != ROOT_ID:
                nodes[row.id].parent = nodes[row.parent]
                nodes[row.parent].children[nodes[row.id].name] = nodes[row.id]
        access = Access(stat.S_IFDIR | 0o755, os.getuid(), os.getgid())
        self.root = nodes.get(ROOT_ID) or Node(ROOT_ID, "", access, time.time_ns(), 0)
        if not nodes:
            self._mark(self.root)
        self._last_id = max(nodes, default=ROOT_ID)
        # A cache directory that has changed hands must not lock its new owner out.
        former = self.root.access.uid
        if access.uid not in (0, former):
            for node in self.root.walk():
                if node.access.uid == former:
                    self.set_access(node, access._replace(mode=node.access.mode))

    @property
    def dirty(self) -> bool:
        return bool(self._changed or self._notes)

    def stored_notes(self) -> dict[int, bytes]:
        """What `annotate` attached to each node id, as of the last commit."""
        return self._database.notes()

    def annotate(self, node: Node, note: Note) -> None:
        """Keep some bytes beside a node, until it goes. They are asked for at the next commit."""
        self._notes[node] = note

    def create(self, parent: Node, name: str, access: Access) -> Node:
        self._last_id += 1
        node = Node(self._last_id, name, access, time.time_ns(), 0)
        self._attach(node, parent, name)
        return node

    def move(self, node: Node, parent: Node, name: str) -> None:
        self._detach(node)
        self._attach(node, parent, name)

    def remove(self, node: Node) -> None:
        assert not node.children
        self._detach(node)

    def read(self, node: Node) -> bytes:
        if node.unsaved is not None:
            return node.unsaved.data
        return self._database.content(node.id) if node.size else b""

    def write(self, node: Node, data: bytes) -> None:
        kept = node.unsaved.kept if node.unsaved else node.size
        appended = kept >= _WORTH_KEEPING and digest(memoryview(data)[: node.size]) == node.digest
        node.unsaved = Content(data, kept if appended else 0)
        node.size, node.digest, node.receipt = len(data), digest(data), b""
        self._mark(node)

    def set_access(self, node: Node, access: Access) -> None:
        node.access = access
        self._mark(node)

    def set_mtime(self, node: Node, mtime_ns: int | None = None) -> None:
        node.mtime_ns = time.time_ns() if mtime_ns is None else mtime_ns
        self._mark(node)

    def set_receipt(self, node: Node, receipt: bytes) -> None:
        node.receipt = receipt
        self._changed.add(node)

    def set_remark(self, node: Node, remark: str) -> None:
        if remark != node.remark:
            node.remark = remark
            self._changed.add(node)

    async def commit(self) -> None:
        """Return once every change so far is on disk. Callers that overlap share the wait."""
        async with self._committing:
            if not self.dirty:
                return
            nodes, notes = self._changed, self._notes
            self._changed, self._notes, self._scrubbed = set(), {}, False
            try:
                changes = _changes(nodes, notes)
                await trio.to_thread.run_sync(self._database.apply, changes)
            except BaseException:
                self._changed |= nodes
                self._notes = notes | self._notes
                raise
            for node in nodes:
                if node.exists and node.unsaved is changes.contents.get(node.id):
                    node.unsaved = None

    async def scrub(self) -> None:
        """Wipe the last traces of all that was removed. It reads the whole database."""
        await self.commit()
        async with self._committing:
            if not self._scrubbed:
                await trio.to_thread.run_sync(self._database.scrub)
                self._scrubbed = True

    async def close(self) -> None:
        await self.commit()
        with suppress(OSError):  # on a full disk, the next mount does this
            await trio.to_thread.run_sync(self._database.join_tails)
            await trio.to_thread.run_sync(self._database.scrub)

    def _mark(self, node: Node) -> None:
        node.ctime_ns = time.time_ns()
        self._changed.add(node)

    def _attach(self, node: Node, parent: Node, name: str) -> None:
        assert parent.exists and name not in parent.children
        node.parent, node.name = parent, name
        parent.children[name] = node
        self._mark(node)
        self.set_mtime(parent)

    def _detach(self, node: Node) -> None:
        assert node.parent is not None
        del node.parent.children[node.name]
        self.set_mtime(node.parent)
        node.parent = None
        self._mark(node)


def _node(row: Row, marks: Marks | None) -> Node:
    _, ctime_ns, receipt, remark = marks or Marks(row.id, row.mtime_ns, b"", b"")
    name, access = os.fsdecode(row.name), Access(row.mode, row.uid, row.gid)
    content = row.size, row.digest, receipt, os.fsdecode(remark)
    return Node(row.id, name, access, row.mtime_ns, ctime_ns, *content)


def _changes(nodes: set[Node], notes: dict[Node, Note]) -> Changes:
    changes = Changes(notes={node.id: note() for node, note in notes.items() if node.exists})
    for node in nodes:
        if not node.exists:
            changes.removed.append(node.id)
            continue
        place = node.id, node.parent.id if node.parent else 0, os.fsencode(node.name)
        changes.rows.append(Row(*place, *node.access, node.mtime_ns, node.size, node.digest))
        changes.marks.append(Marks(node.id, node.ctime_ns, node.receipt, os.fsencode(node.remark)))
        if node.unsaved is not None:
            changes.contents[node.id] = node.unsaved
    return changes
