"""The tree of users' files. A change applies at once in memory, is told to those who follow the
tree, and reaches the disk within a second. Whoever must know that it has waits for `commit`."""

import errno
import itertools
import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import trio
from cachetools import LRUCache

from kvfs.bell import Bell
from kvfs.files.database import Changes, Content, Database, Marks, Row, digest
from kvfs.files.node import ROOT_ID, Access, Node
from kvfs.files.open_files import OpenFiles
from kvfs.sizes import KIB, MIB

Note = Callable[[], bytes]

_WORTH_KEEPING = 256 * KIB  # a smaller file is written whole when it is appended to
_CACHED_FILE_BYTES, _CACHED_BYTES = MIB, 8 * MIB
_COMMIT_SECONDS = 1.0
_SCRUBBING_SHARE = 0.01  # of the time, since it takes longer the larger the database is


class Change(NamedTuple):
    """Something has happened to a name. `node` has it or had it, unless it is the daemon's."""

    directory: Node
    name: str
    node: Node | None
    relinked: bool  # whether the name has come or gone, rather than its file's having changed


class Tree:
    """If a commit fails its changes stay pending, and the next commit tries them again."""

    def __init__(self, database: Database) -> None:
        self.open = OpenFiles(self)
        self._database = database
        self._changed: set[Node] = set()
        self._notes: dict[Node, Note] = {}
        self._committing = trio.Lock()
        self._scrubbed = False
        self._dirtied = Bell()
        self._scrubbing_seconds = 0.0
        self._cache: LRUCache[Node, bytes] = LRUCache(_CACHED_BYTES, lambda data: len(data) + 256)
        self._followers: list[Callable[[Change], None]] = []
        self._untold: dict[Change, None] = {}
        self._depth = 0
        database.prepare()
        rows, marks = database.rows(), {marks.node: marks for marks in database.marks()}
        nodes = {row.id: _node(row, marks.get(row.id)) for row in rows}
        for row in rows:
            if row.id != ROOT_ID:
                nodes[row.id].parent = nodes[row.parent]
                nodes[row.parent].children[nodes[row.id].name] = nodes[row.id]
        access = Access.own(stat.S_IFDIR | 0o755)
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

    # Following it

    def follow(self, follower: Callable[[Change], None]) -> None:
        """Followers are told in the order in which they came, and may change the tree."""
        self._followers.append(follower)

    @contextmanager
    def at_once(self) -> Iterator[None]:
        """Followers hear of these changes only when all are made. Nothing may wait in here."""
        self._depth += 1
        try:
            yield
        finally:
            try:
                while self._depth == 1 and self._untold:
                    changes, self._untold = self._untold, {}
                    for change, follower in itertools.product(changes, self._followers):
                        follower(change)
            finally:
                self._depth -= 1

    def tell(self, change: Change) -> None:
        with self.at_once():
            self._untold[change] = None

    def tell_of(self, node: Node) -> None:
        if node.parent:
            self.tell(Change(node.parent, node.name, node, relinked=False))

    # Changing it

    def annotate(self, node: Node, note: Note) -> None:
        """Keep some bytes beside a node, until it goes. They are asked for at the next commit."""
        self._notes[node] = note
        self._dirtied.ring()

    def create(self, parent: Node, name: str, access: Access) -> Node:
        self._last_id += 1
        node = Node(self._last_id, name, access, time.time_ns(), 0)
        self._attach(node, parent, name)
        return node

    def move(self, node: Node, parent: Node, name: str) -> None:
        with self.at_once():
            self._detach(node)
            self._attach(node, parent, name)

    def remove(self, node: Node) -> None:
        assert not node.children
        self._cache.pop(node, None)
        self._detach(node)

    def write(self, node: Node, data: bytes) -> None:
        kept = node.unsaved.kept if node.unsaved else node.size
        appended = kept >= _WORTH_KEEPING and digest(memoryview(data)[: node.size]) == node.digest
        node.unsaved = Content(data, kept if appended else 0)
        node.size, node.digest, node.receipt = len(data), digest(data), b""
        self._remember(node, data)
        self._mark(node)
        self.tell_of(node)

    def set_access(self, node: Node, access: Access) -> None:
        node.access = access
        self._mark(node)
        self.tell_of(node)

    def set_mtime(self, node: Node, mtime_ns: int | None = None) -> None:
        node.mtime_ns = time.time_ns() if mtime_ns is None else mtime_ns
        self._mark(node)

    def set_receipt(self, node: Node, receipt: bytes) -> None:
        node.receipt = receipt
        self._dirty(node)

    def set_remark(self, node: Node, remark: str) -> None:
        if remark != node.remark:
            node.remark = remark
            self._dirty(node)

    # Reading it

    async def fetch(self, node: Node) -> bytes:
        """A file's stored content, without holding up the event loop for a commit."""
        while (data := self._at_hand(node)) is None:
            wanted = node.digest
            data = await trio.to_thread.run_sync(self._database.content, node.id)
            if node.digest == wanted:
                if digest(data) != wanted:
                    raise OSError(errno.ESTALE, "the file was removed")
                return self._remember(node, data)
        return data

    def read(self, node: Node) -> bytes:
        """For a small file, or one that was just fetched. Any other may wait for a commit."""
        data = self._at_hand(node)
        return self._remember(node, self._database.content(node.id)) if data is None else data

    def _at_hand(self, node: Node) -> bytes | None:
        if node.unsaved is not None:
            return node.unsaved.data
        return self._cache.get(node) if node.size else b""

    def _remember(self, node: Node, data: bytes) -> bytes:
        self._cache.pop(node, None)
        if node.exists and len(data) <= _CACHED_FILE_BYTES:
            self._cache[node] = data
        return data

    # Keeping it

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

    async def try_commit(self) -> None:
        """For changes that must go ahead on a full disk. A later commit takes them along."""
        with suppress(OSError):
            await self.commit()

    async def commit_soon(self) -> None:
        await self._dirtied.until(lambda: self.dirty)
        await trio.sleep(_COMMIT_SECONDS)
        await self.try_commit()

    async def scrub_soon(self) -> None:
        await self._dirtied.until(lambda: self.dirty or not self._scrubbed)
        await trio.sleep(max(_COMMIT_SECONDS, self._scrubbing_seconds / _SCRUBBING_SHARE))
        with suppress(OSError):
            await self.scrub()

    async def scrub(self) -> None:
        """Wipe the last traces of all that was removed. It reads the whole database."""
        await self.commit()
        async with self._committing:
            if not self._scrubbed:
                started = trio.current_time()
                await trio.to_thread.run_sync(self._database.scrub)
                self._scrubbed, self._scrubbing_seconds = True, trio.current_time() - started

    async def close(self) -> None:
        await self.commit()
        with suppress(OSError):  # on a full disk, the next mount does this
            await trio.to_thread.run_sync(self._database.join_tails)
            await trio.to_thread.run_sync(self._database.scrub)

    def _mark(self, node: Node) -> None:
        node.ctime_ns = time.time_ns()
        self._dirty(node)

    def _dirty(self, node: Node) -> None:
        self._changed.add(node)
        self._dirtied.ring()

    def _attach(self, node: Node, parent: Node, name: str) -> None:
        assert parent.exists and name not in parent.children
        node.parent, node.name = parent, name
        parent.children[name] = node
        self._mark(node)
        self.set_mtime(parent)
        self.tell(Change(parent, name, node, relinked=True))

    def _detach(self, node: Node) -> None:
        assert node.parent is not None
        parent, node.parent = node.parent, None
        del parent.children[node.name]
        self.set_mtime(parent)
        self._mark(node)
        self.tell(Change(parent, node.name, node, relinked=True))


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
