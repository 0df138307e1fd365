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

from kvfs.errors import UNEXPECTED, BadInput, Busy, Failed, KvfsError, Overloaded, describe
from kvfs.files.node import Node
from kvfs.files.tree import Tree
from kvfs.models.models import Models
from kvfs.names import MAX_PENDING_ASKS, answer_name, ask_name, is_answer
from kvfs.namespace.answering import generate
from kvfs.namespace.ask import Ask
from kvfs.namespace.evidence import seal
from kvfs.namespace.folder import Folder
from kvfs.namespace.pairs import receipt_of
from kvfs.namespace.standing import Standing
from kvfs.prefixes.options_file import options_files, read_options
from kvfs.prefixes.record import Extent
from kvfs.prefixes.registry import text_of
from kvfs.tasks import Tasks

PATIENCE_SECONDS = 30  # for a source or options whose writer has gone silent
# A stored remark is one of these words, or else the cause of a failure.
UNANSWERED, _NO_SOURCE, _REFUSED = "unanswered", "sourceless", "refused"
_WORDING = {
    UNANSWERED: "kvfs stopped before it was answered: write it again",
    _NO_SOURCE: "waiting for a source",
    _REFUSED: "its text, source or options could not be used: write it again",
}
_TOO_MANY = f"{MAX_PENDING_ASKS} asks are pending: try again when some are done"


class Asks:
    def __init__(self, tree: Tree, models: Models, tasks: Tasks) -> None:
        self._tree, self._models, self._tasks = tree, models, tasks
        self._standing = Standing(tree)
        self._pending: set[Ask] = set()
        self._copied: set[Ask] = set()  # these count against the limit only once they run
        self._held_up: dict[Node, dict[Ask, Folder]] = {}  # by the file that they wait for

    @property
    def count(self) -> int:
        return len(self._pending | self._copied)

    def admit(self, folder: Folder, name: str, pid: int) -> None:
        """Raises if this name is an ask that cannot be made now."""
        if (answer := answer_name(name)) is None:
            return
        earlier = folder.asks.get(answer)
        if earlier and (not earlier.copied or self._tree.open[earlier.file].writers):
            folder.set_problem(
                name, cause := "a write was refused, since it was still being answered"
            )
            raise Busy(cause)
        if len(self._pending) >= MAX_PENDING_ASKS and not folder.copy.includes(pid):
            folder.set_problem(name, _TOO_MANY)
            raise Overloaded(_TOO_MANY)

    def submit(self, folder: Folder, file: Node, *, put: bool) -> None:
        """A file has become an ask. Call it within the tree's `at_once`."""
        name = answer_name(file.name)
        assert name is not None
        if earlier := folder.asks.get(name):
            self._end(folder, earlier, Failed("another ask took its place"), judged=False)
        folder.set_problem(file.name, None)
        author = folder.pairs.author_of(file.name)
        access = file.access._replace(mode=stat.S_IFREG | file.access.mode & 0o666 | 0o600)
        ask = Ask(file, name, access, put, bool(author and folder.copy.includes(author.pid)))
        folder.asks[name] = ask
        (self._copied if ask.copied else self._pending).add(ask)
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
        source = self._tree.open[folder.source]
        if folder.source and (source.rewriters or not source.writers):
            waiting, folder.sourceless_asks = folder.sourceless_asks, {}
            with self._tree.at_once():
                for file in waiting.values():
                    self.submit(folder, file, put=True)

    def displace(self, folder: Folder, answer: str) -> None:
        """Somebody is making a file of an answer's name. An ask that has not started goes on."""
        if (ask := folder.asks.get(answer)) and ask.judged.is_set():
            self._end(folder, ask, Failed("its answer was replaced"))
        elif ask:
            ask.makes_way_for = None
        file = folder.directory.children.get(ask_name(answer))
        if file and answer not in folder.asks and file.name not in folder.sourceless_asks:
            self._tree.set_remark(file, "")

    def fail(self, folder: Folder, ask: Ask, cause: str) -> None:
        """The answer goes, and its readers get an error."""
        if ask.answer.done:
            return
        with self._tree.at_once():
            if not ask.judged.is_set():
                self._standing.clear(folder, ask)
            self._tree.set_remark(ask.file, cause)
            self._end(folder, ask, Failed(cause))

    def recover(self, folder: Folder, file: Node) -> None:
        """Call at mount for each file with a remark. No ask starts or keeps a stale answer."""
        name = answer_name(file.name)
        if name is None or file.remark not in (UNANSWERED, _NO_SOURCE):
            return
        if folder.source is None:
            self._wait_for_source(folder, file)
            return
        ask = Ask(file, name, file.access, put=True, copied=False, question=self._tree.read(file))
        with suppress(KvfsError):
            old = folder.directory.children.get(name)
            if old and self._standing.confirm(folder, ask, old):
                self._tree.set_remark(file, "")
                return
        self._standing.clear(folder, ask)
        self._tree.set_remark(file, UNANSWERED)

    def status_lines(self, folder: Folder) -> Iterator[str]:
        """What is to be said of each ask: why it waits or failed, or what its answer lacks."""
        children = folder.directory.children
        for name, file in children.items():
            if is_answer(name) and name not in folder.asks and (receipt := receipt_of(file)):
                context = None
                with suppress(BadInput):
                    context = self._standing.context(folder, name) if folder.source else None
                asked = children.get(name := ask_name(name))
                if receipt.cut:
                    yield f"{name}: its answer was cut short by {receipt.cut}"
                if context and asked and not receipt.is_for(seal(asked.digest), context):
                    yield f"{name}: its answer is from an earlier text, source or options"
            elif file.remark and (answer := answer_name(name)):
                if ask := folder.asks.get(answer):
                    if ask.waiting_for:
                        yield f"{name}: waiting for {ask.waiting_for}"
                elif not (file.remark == _REFUSED and name in folder.problems):
                    yield f"{name}: {_WORDING.get(file.remark, file.remark)}"

    def _fail_with(self, folder: Folder, ask: Ask, error: Exception) -> None:
        """Bad input's cause can quote another file, so it is not stored with the ask."""
        if isinstance(error, BadInput) and not ask.answer.done:
            folder.set_problem(ask_name(ask.answer_name), describe(error))
        self.fail(folder, ask, _REFUSED if isinstance(error, BadInput) else describe(error))

    def _advance(self, folder: Folder, ask: Ask) -> None:
        if ask.judged.is_set():
            if text_of(folder.source) not in ask.sources:
                self.fail(folder, ask, "the source changed before the answer was complete")
            return
        if folder.source is None:
            self._end(folder, ask, Failed("there is no source"), judged=False)
            if folder.directory.children.get(ask_name(ask.answer_name)) is ask.file:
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
            self._fail_with(folder, ask, error)

    def _judge(self, folder: Folder, ask: Ask) -> None:
        old = folder.directory.children.get(ask.answer_name)
        if old and self._standing.is_faithful_copy(folder, ask, old, whole=True):
            return self._keep(folder, ask, old)
        ask.waiting_for = (
            "the copy to end" if folder.copy.going else self._writer_in_the_way(folder, ask)
        )
        if ask.waiting_for:
            return None
        if old and self._standing.confirm(folder, ask, old):
            return self._keep(folder, ask, old)
        return self._start(folder, ask)

    def _writer_in_the_way(self, folder: Folder, ask: Ask) -> str | None:
        answer = folder.directory.children.get(ask.answer_name) if ask.copied else None
        options = options_files(self._tree, folder.directory, ask.answer_name)
        for node in folder.source, *options.values(), answer:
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
        self._tree.set_remark(file, _NO_SOURCE)
        folder.sourceless_asks[file.name] = file

    def _keep(self, folder: Folder, ask: Ask, answer: Node) -> None:
        self._tree.set_remark(ask.file, "")
        ask.whole = self._tree.read(answer)
        self._end(folder, ask)

    def _start(self, folder: Folder, ask: Ask) -> None:
        source, files = folder.source, options_files(self._tree, folder.directory, ask.answer_name)
        assert source is not None
        self._standing.clear(folder, ask)
        if ask.answer_name in folder.directory.children:
            raise Failed(f"{ask.answer_name} is a directory")
        if self._tasks.stopping:
            raise Failed(UNANSWERED)
        if ask not in self._pending and len(self._pending) >= MAX_PENDING_ASKS:
            raise Overloaded(_TOO_MANY)
        options = read_options({name: self._tree.open.content(f) for name, f in files.items()})
        model = self._models.named(options.model, " with ".join(files))
        # As a reader would get it, with what an open handle has appended.
        appended = self._tree.open.content(source) if self._tree.open[source].writers else None
        size = source.size if appended is None else len(appended)
        context = self._standing.context(folder, ask.answer_name)
        ask.sources = text_of(source), (source.name, Extent(size, self._tree.open.digest(source)))
        ask.judged.set()
        self._pending.add(ask)
        folder.pairs.forget(ask.answer_name)

        async def run() -> None:
            try:
                text = await self._tree.fetch(source) if appended is None else appended
                cut = await generate(folder, ask, text, model, options.over(model.sampling))
                if not ask.answer.done:
                    await self._publish(folder, ask, context, cut)
            except (KvfsError, OSError) as error:
                self._fail_with(folder, ask, error)
            finally:
                self.fail(folder, ask, UNEXPECTED)

        self._tasks.spawn(run)

    async def _publish(self, folder: Folder, ask: Ask, context: str, cut: str) -> None:
        tree, ask.whole = self._tree, ask.answer.reply.message().content.encode()
        self._withdraw(folder, ask)
        with tree.at_once():
            file = tree.create(folder.directory, ask.answer_name, ask.access)
            tree.write(file, ask.whole)
            self._standing.sign(file, ask, context, cut)
        tree.set_remark(ask.file, "")
        await tree.try_commit()
        ask.answer.end()

    def _end(
        self, folder: Folder, ask: Ask, error: Exception | None = None, *, judged: bool = True
    ) -> None:
        self._withdraw(folder, ask)
        if judged and not ask.judged.is_set():
            folder.pairs.forget(ask.answer_name)
        ask.judged.set()
        ask.answer.end(error)

    def _withdraw(self, folder: Folder, ask: Ask) -> None:
        if folder.asks.get(ask.answer_name) is ask:
            del folder.asks[ask.answer_name]
        self._pending.discard(ask)
        self._copied.discard(ask)
