"""Every directory's `Folder`. What callers do reaches copies, prefixes and asks through here."""

import stat
from collections.abc import Callable
from functools import cache

import trio

from kvfs.bell import Bell
from kvfs.errors import Stopped
from kvfs.files.node import Access, Node
from kvfs.files.tree import Change, Tree
from kvfs.names import (
    CHUNKS,
    CONTROL,
    IN_CONTROL,
    META,
    SOURCES,
    answer_name,
    is_answer,
    is_options,
)
from kvfs.namespace.asks import Asks
from kvfs.namespace.copying import TOOLS, Act, Call, Copy, Phase
from kvfs.namespace.evidence import as_meta
from kvfs.namespace.folder import Folder
from kvfs.namespace.pairs import Author
from kvfs.namespace.remarks import UNANSWERED
from kvfs.prefixes.registry import Prefixes
from kvfs.processes import Process, has_ended
from kvfs.tasks import Tasks

_POLL_SECONDS = 0.1  # for the exit of a copier


class Folders:
    def __init__(self, tree: Tree, prefixes: Prefixes, asks: Asks, tasks: Tasks) -> None:
        self._tree, self._prefixes, self._asks, self._tasks = tree, prefixes, asks, tasks
        self._folders: dict[Node, Folder] = {}
        self._copying: set[Folder] = set()
        self._copy_began = Bell()
        if CONTROL not in tree.root.children:
            tree.create(tree.root, CONTROL, Access.own(stat.S_IFDIR | 0o755))
        control = self[tree.root.children[CONTROL]]
        for name in control.directory.children.keys() & IN_CONTROL:
            control.displaced.set_aside(control.directory.children[name], name)
        for node in [node for node in tree.root.walk() if node.remark]:
            if node.parent:
                asks.recover(self[node.parent], node)
        tree.follow(self._follow)
        tasks.repeat(self._end_copies_soon)

    def __getitem__(self, directory: Node) -> Folder:
        folder = self._folders.get(directory) or Folder(directory, self._tree, self._prefixes)
        if directory.exists:
            self._folders[directory] = folder
        return folder

    # Files

    def admit(self, folder: Folder, name: str, process: Process) -> None:
        """Raises if a file of this name may not be written now."""
        if self._tasks.stopping:
            raise Stopped("kvfs is stopping")
        self._asks.admit(folder, name, process.pid)

    def written(self, node: Node, process: Process, act: Act, *, put: bool = False) -> None:
        """A process has begun to change a file, or has `put` one in place."""
        assert node.parent is not None
        folder, name = self[node.parent], node.name
        author = Author(process.pid, exclusive=act is Act.CREATE)
        with self._tree.at_once():
            self.hear(folder, act, name, process)
            if is_answer(name):
                self._asks.displace(folder, name)
                folder.pairs.arrive(name, author)
            elif answer_name(name) and stat.S_ISREG(node.access.mode):
                folder.pairs.arrive(name, author)
                self._asks.submit(folder, node, put=put or process.name in TOOLS)

    def inspect(self, folder: Folder, name: str, node: Node, process: Process) -> None:
        """A whole file has come under a name. A report of kvfs's own proves a copy."""
        if name == META and (meta := as_meta(self._tree.read(node))):
            self.hear(folder, Act.PROVE, name, process)
            folder.pairs.vouch(meta)
            for answer in meta.answers or ():
                self._adopt(folder, answer)
            self._asks.follow_all(folder)
        folder.displaced.review()

    def take_in_soon(self, folder: Folder) -> None:
        self._tasks.spawn(folder.take_in)

    def _follow(self, change: Change) -> None:
        directory, name, node, _ = change
        if node and not node.exists and (removed := self._folders.pop(node, None)):
            removed.close_intake()
            self._copying.discard(removed)
            self._prefixes.set_copying(node, False)
        if not directory.exists:
            return
        folder, gone = self[directory], name not in directory.children
        if name == CHUNKS and folder.prefix is None:  # it has lingered long enough
            folder.close_intake()
        if name in SOURCES and folder.parts:
            folder.displaced.clear_names()
        if is_answer(name):
            self._adopt(folder, name)
        if gone and not folder.copy.going:
            folder.pairs.new.pop(name, None)
        if name in SOURCES or is_options(name):
            if gone:  # a line about it may quote it
                folder.forget_problems_with(name)
            self._asks.follow_all(folder)
        self._asks.follow(folder, name, node)

    def _adopt(self, folder: Folder, name: str) -> None:
        """Give a copied answer the receipt that it had where kvfs generated it."""
        answer = folder.directory.children.get(name)
        if answer and (receipt := folder.pairs.receipt_for(answer)) and receipt.context:
            self._tree.set_receipt(answer, str(receipt).encode())

    # Copies

    def hear(self, folder: Folder, act: Act, name: str, process: Process) -> None:
        """Tell a directory's copy of a call, before acting on that."""
        if folder.copy.going and not folder.copy.includes(process.pid):
            self._end_if_over(folder)
        now = trio.current_time()
        self._become(folder, folder.copy.after(Call(act, name, process, now)))
        if folder.copy.phase is Phase.PROVEN:
            # A copier returns to a directory only when it is done with those inside it.
            above = folder.directory.parent
            while above is not None:
                if (outer := self[above]).copy.includes(process.pid):
                    outer.copy = outer.copy.after(Call(Act.GO_ON, "", process, now))
                above = above.parent

    def end_copy(self, folder: Folder) -> None:
        self._become(folder, folder.copy.ended())

    def _end_if_over(self, folder: Folder, has_ended: Callable[[int], bool] = has_ended) -> None:
        if folder.copy.is_over(trio.current_time(), has_ended):
            self.end_copy(folder)

    def _become(self, folder: Folder, copy: Copy) -> None:
        before, folder.copy = folder.copy, copy
        if copy.hides_anything and folder.directory.exists:
            self._copying.add(folder)
            self._copy_began.ring()
        else:
            self._copying.discard(folder)
        if copy.going and copy.copiers.isdisjoint({0, *before.copiers}):
            folder.displaced.keep_all()
        if copy.finished and not before.finished:
            folder.pairs.expect_no_more()
        if before.going != copy.going:
            self._prefixes.set_copying(folder.directory, copy.going and folder.directory.exists)
        if before.going and not copy.going:
            if before.brings_state and (prefix := folder.live_prefix):
                self.take_in_soon(folder)
                folder.complete_copy(prefix)
            self._asks.follow_all(folder)
            folder.pairs.copy_ended(folder.has_judged)
            folder.displaced.copy_ended()

    async def _end_copies_soon(self) -> None:
        await self._copy_began.until(lambda: self._copying)
        await trio.sleep(_POLL_SECONDS)
        is_gone = cache(has_ended)  # one process may be copying into thousands
        for folder in list(self._copying):
            self._end_if_over(folder, is_gone)

    # The mount

    async def finish_erasing(self) -> None:
        await self._prefixes.stop_lingering()
        await self._tree.scrub()

    def stop(self) -> None:
        """End every copy and ask."""
        for folder in list(self._copying):
            self.end_copy(folder)
        for folder in list(self._folders.values()):
            for ask in list(folder.asks.values()):
                self._asks.docket.fail(folder, ask, UNANSWERED)

    async def wind_up(self) -> None:
        """At shutdown, give the prefixes the blobs that have been copied in."""
        for folder in [folder for folder in self._folders.values() if folder.intake]:
            await folder.take_in()
            folder.close_intake()
