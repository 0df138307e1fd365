"""When an ask is answered.

An ask waits until its text, its source and its options are whole and no copy is going on. It is
then judged: either the answer in its place stands, or it runs. What is owed to an ask is a remark
on its file, so it outlasts the daemon.
"""

import stat
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import trio

from kvfs.errors import (
    Busy,
    Failed,
    KvfsError,
    Overloaded,
)
from kvfs.files.node import Node
from kvfs.files.tree import Tree
from kvfs.models.models import Models
from kvfs.names import answer_name, ask_name, is_say
from kvfs.namespace.ask import Ask
from kvfs.namespace.docket import TOO_MANY, Docket
from kvfs.namespace.folder import Folder
from kvfs.namespace.remarks import NO_SOURCE, UNANSWERED, status_lines
from kvfs.namespace.runs import Runs
from kvfs.namespace.standing import Standing
from kvfs.namespace.turns import Turns, say_in_the_way
from kvfs.prefixes.log import Log
from kvfs.prefixes.options_file import options_files
from kvfs.prefixes.source import text_of
from kvfs.store.store import Store
from kvfs.tasks import Tasks

PATIENCE_SECONDS = 30  # for a source or options whose writer has gone silent


class Asks:
    def __init__(self, tree: Tree, models: Models, store: Store, tasks: Tasks, log: Log) -> None:
        self._tree, self._tasks = tree, tasks
        self._standing = standing = Standing(tree)
        self.docket = Docket(tree, standing, log, self._after_a_say)
        self._runs = Runs(tree, models, tasks, self.docket, standing, Turns(tree, store))
        self._held_up: dict[Node, dict[Ask, Folder]] = {}  # by the file that they wait for

    def admit(self, folder: Folder, name: str, pid: int) -> None:
        """Raises if this name is an ask that cannot be made now."""
        if (answer := answer_name(name)) is None:
            return
        earlier = folder.asks.get(answer)
        if earlier and (not earlier.copied or self._tree.open[earlier.file].writers):
            cause = "a write was refused, since it was still being answered"
            raise self.docket.refuse(folder, name, Busy(cause))
        if self.docket.is_full and not folder.copy.includes(pid):
            raise self.docket.refuse(folder, name, Overloaded(TOO_MANY))

    def submit(self, folder: Folder, file: Node, *, put: bool) -> None:
        """A file has become an ask. Call it within the tree's `at_once`."""
        name = answer_name(file.name)
        assert name is not None
        if earlier := folder.asks.get(name):
            self.docket.end(folder, earlier, Failed("another ask took its place"), judged=False)
        folder.set_problem(file.name, None)
        author = folder.pairs.author_of(file.name)
        access = file.access._replace(mode=stat.S_IFREG | file.access.mode & 0o666 | 0o600)
        copied = bool(author and folder.copy.includes(author.pid))
        ask = Ask(file, file.name, name, access, put, copied)
        self.docket.enter(folder, ask)
        self._tree.set_remark(file, UNANSWERED)
        old = folder.directory.children.get(name)
        if old and self._standing.is_plainly_stale(folder, ask, old):
            self._standing.clear(folder, ask)
        self._advance(folder, ask)

    def follow(self, folder: Folder, name: str, node: Node | None) -> None:
        """One name has changed."""
        for held, place in self._held_up.pop(node, {}).items() if node else ():
            self._advance(place, held)
        if folder.sourceless_asks.get(name) is not folder.directory.children.get(name):
            folder.sourceless_asks.pop(name, None)
        if ask := folder.asks.get(answer_name(name) or name):
            self._advance(folder, ask)

    def follow_all(self, folder: Folder) -> None:
        """Something has changed that any ask may be waiting for."""
        for ask in list(folder.asks.values()):
            self._advance(folder, ask)
        parts = [self._tree.open[part] for part in folder.parts]
        if parts and all(part.rewriters or not part.writers for part in parts):
            waiting, folder.sourceless_asks = folder.sourceless_asks, {}
            with self._tree.at_once():
                for file in waiting.values():
                    self.submit(folder, file, put=True)

    def displace(self, folder: Folder, answer: str) -> None:
        """Somebody is making a file of an answer's name. An ask that has not started goes on."""
        if (ask := folder.asks.get(answer)) and ask.judged.is_set():
            self.docket.end(folder, ask, Failed("its answer was replaced"))
        elif ask:
            ask.makes_way_for = None
        file = folder.directory.children.get(ask_name(answer))
        if file and answer not in folder.asks and file.name not in folder.sourceless_asks:
            self._tree.set_remark(file, "")

    def recover(self, folder: Folder, file: Node) -> None:
        """Call at mount for each file with a remark. No ask starts or keeps a stale answer."""
        name = answer_name(file.name)
        if name is None or file.remark not in (UNANSWERED, NO_SOURCE):
            return
        if is_say(file.name):
            self._tree.set_remark(file, UNANSWERED)
            return
        if not folder.parts:
            self._wait_for_source(folder, file)
            return
        ask = Ask(file, file.name, name, file.access, put=True, copied=False)
        ask.question = self._tree.read(file)
        with suppress(KvfsError):
            old = folder.directory.children.get(name)
            if old and self._standing.confirm(folder, ask, old):
                self._tree.set_remark(file, "")
                return
        self._standing.clear(folder, ask)
        self._tree.set_remark(file, UNANSWERED)

    def status_lines(self, folder: Folder) -> Iterator[str]:
        return status_lines(folder, self._standing)

    def _after_a_say(self, folder: Folder) -> None:
        self._tasks.at(0, partial(self.follow_all, folder))

    def _advance(self, folder: Folder, ask: Ask) -> None:
        if ask.judged.is_set():
            if text_of(folder.parts) not in ask.sources:
                self.docket.fail(folder, ask, "the source changed before the answer was complete")
            return
        if not folder.parts:
            self.docket.end(folder, ask, Failed("there is no source"), judged=False)
            if folder.directory.children.get(ask.name) is ask.file:
                self._wait_for_source(folder, ask.file)
            return
        if ask.question is None:
            if self._tree.open[ask.file].writers:
                ask.waiting_for = "its writer to close it"
                return
            ask.question, ask.written = self._tree.open.content(ask.file), trio.current_time()
        try:
            with self._tree.at_once():
                self._judge(folder, ask)
        except (KvfsError, OSError) as error:
            self.docket.fail_with(folder, ask, error)

    def _judge(self, folder: Folder, ask: Ask) -> None:
        old = None if ask.is_say else folder.directory.children.get(ask.answer_name)
        if old and self._standing.is_faithful_copy(folder, ask, old, whole=True):
            return self._keep(folder, ask, old)
        ask.waiting_for = (
            "the copy to end" if folder.copy.going else self._writer_in_the_way(folder, ask)
        )
        if ask.is_say and not ask.waiting_for:
            if ask.copied and (ask.put or folder.pairs.has_listed_say(ask.name, ask.seal)):
                raise Failed("it came in a copy, which repeats no turn: write it again")
            ask.waiting_for = say_in_the_way(folder, ask)
        if ask.waiting_for:
            return None
        if old and self._standing.confirm(folder, ask, old):
            return self._keep(folder, ask, old)
        return self._runs.start(folder, ask)

    def _writer_in_the_way(self, folder: Folder, ask: Ask) -> str | None:
        answer = folder.directory.children.get(ask.answer_name) if ask.copied else None
        options = options_files(self._tree, folder.directory, ask.answer_name)
        for node in *folder.parts, *options.values(), answer:
            if node and self._tree.open[node].rewriters:
                deadline = max(self._tree.open[node].last_write, ask.written) + PATIENCE_SECONDS
                if trio.current_time() >= deadline:
                    raise Failed(
                        f"{node.name} is half written, and its writer has been silent for "
                        f"{PATIENCE_SECONDS} s: close it, and ask again"
                    )
                self._held_up.setdefault(node, {})[ask] = folder
                if ask.alarm <= trio.current_time():
                    ask.alarm = deadline
                    self._tasks.at(deadline, partial(self._advance, folder, ask))
                return f"{node.name} to be closed by its writer"
        return None

    def _wait_for_source(self, folder: Folder, file: Node) -> None:
        self._tree.set_remark(file, NO_SOURCE)
        folder.sourceless_asks[file.name] = file

    def _keep(self, folder: Folder, ask: Ask, answer: Node) -> None:
        self._tree.set_remark(ask.file, "")
        ask.whole = self._tree.read(answer)
        self.docket.end(folder, ask)
