"""Every directory's `Folder`. What callers do reaches copies, prefixes and asks through here."""

import stat
from collections.abc import Callable
from functools import cache

import trio

from kvfs.files.tree import Node
from kvfs.prefixes.asks import UNANSWERED, Asks
from kvfs.prefixes.copying import TOOLS, Act, Call, Copy, Phase
from kvfs.prefixes.evidence import as_meta
from kvfs.prefixes.folder import Folder
from kvfs.prefixes.names import META, OPTIONS, SOURCES, answer_name, is_answer
from kvfs.prefixes.pairs import Author
from kvfs.prefixes.prefix import Prefix
from kvfs.prefixes.services import Services
from kvfs.processes import Process, has_ended


class Folders:
    def __init__(self, services: Services, asks: Asks) -> None:
        self._services = services
        self._asks = asks
        self._folders: dict[Node, Folder] = {}
        self._restless: set[Folder] = set()
        self._copying: set[Folder] = set()
        notes = services.tree.stored_notes()
        for node in list(services.tree.root.walk()):
            if node.is_directory:
                self[node].refresh(notes.get(node.id, b""))
                if node.id in notes and self[node].prefix is None:
                    services.tree.annotate(node, bytes)  # its source went just before a crash
            elif node.remark and node.parent:
                asks.recover(self[node.parent], node)

    def __getitem__(self, directory: Node) -> Folder:
        folder = self._folders.get(directory) or Folder(self._services, directory)
        if directory.exists:
            self._folders[directory] = folder
        return folder

    def all(self) -> list[Folder]:
        return list(self._folders.values())

    def prefixes_in(self, directory: Node) -> list[Prefix]:
        folders = filter(None, map(self._folders.get, directory.walk()))
        return [prefix for folder in folders if (prefix := folder.live_prefix)]

    # Files

    def written(self, node: Node, process: Process, act: Act, *, put: bool = False) -> None:
        """A process has begun to change a file, or has `put` one in place."""
        assert node.parent is not None
        folder, name = self[node.parent], node.name
        self.hear(folder, act, name, process)
        author = Author(process.pid, exclusive=act is Act.CREATE)
        if is_answer(name):
            self._asks.displace(folder, name)
            folder.pairs.note(name, author)
        elif answer_name(name) and stat.S_ISREG(node.access.mode):
            folder.pairs.note(name, author)
            self._asks.submit(folder, node, put=put or process.name in TOOLS)

    def changed(self, directory: Node, name: str) -> Folder:
        """Call after a name was made or removed, and when its file has been saved or closed."""
        folder = self[directory]
        folder.refresh()
        self._restless.add(folder)
        if is_answer(name):
            self._adopt(folder, name)
        if name not in directory.children and not folder.copy.going:
            folder.pairs.new.pop(name, None)
        if name in SOURCES or name == OPTIONS:
            if name not in directory.children:  # a line about it may quote it
                folder.problems.clear()
            self._asks.follow_all(folder)
        else:
            self._asks.follow(folder, name)
        return folder

    def inspect(self, folder: Folder, name: str, node: Node, process: Process) -> None:
        """A whole file has come under a name. A report of kvfs's own proves a copy."""
        if name == META and (meta := as_meta(self._services.tree.read(node))):
            self.hear(folder, Act.PROVE, name, process)
            folder.pairs.vouch(meta)
            for answer in meta.answers or ():
                self._adopt(folder, answer)
            self._asks.follow_all(folder)
        folder.displaced.review()

    def remove(self, directory: Node) -> None:
        """Remove an empty directory, with what a prefix in it still held."""
        folder = self[directory]
        folder.discard()
        self._restless.discard(folder)
        self._copying.discard(folder)
        del self._folders[directory]
        self._services.tree.remove(directory)

    def _adopt(self, folder: Folder, name: str) -> None:
        """Give a copied answer the receipt that it had where kvfs generated it."""
        answer = folder.directory.children.get(name)
        if answer and (receipt := folder.pairs.receipt_for(answer)) and receipt.context:
            self._services.tree.set_receipt(answer, str(receipt).encode())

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
        else:
            self._copying.discard(folder)
        if copy.going and copy.copiers.isdisjoint({0, *before.copiers}):
            folder.displaced.keep_all()
        if copy.finished and not before.finished:
            folder.pairs.expect_no_more()
        if before.going and not copy.going:
            self._restless.add(folder)
            if before.brings_state:
                folder.complete_copy()
            self._asks.follow_all(folder)
            folder.pairs.copy_ended(folder.has_judged)

    # Time

    def tick(self) -> None:
        is_gone = cache(has_ended)  # one process may be copying into thousands
        for folder in list(self._copying):
            self._end_if_over(folder, is_gone)
        self._asks.tick()
        self._restless = {folder for folder in self._restless if not folder.rest()}

    def stop_lingering(self) -> None:
        for folder in self._restless:
            folder.linger(0)
        self.tick()

    def stop(self) -> None:
        """End every copy, ask and prefill."""
        for folder in list(self._copying):
            self.end_copy(folder)
        for folder in self._folders.values():
            for ask in list(folder.asks.values()):
                self._asks.fail(folder, ask, UNANSWERED)
            if folder.prefix and folder.prefix.prefill and not folder.prefix.prefill.patient:
                folder.prefix.prefill.stop()

    async def wind_up(self) -> None:
        """At shutdown, record the keys of every changed source so that its state is kept."""
        for folder in self._restless:
            await folder.take_in()
            if folder.live_prefix:
                folder.live_prefix.forget_old_text()
            else:
                folder.discard()
        for folder in self._folders.values():
            folder.close_intake()
