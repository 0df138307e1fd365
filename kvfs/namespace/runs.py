"""Running an ask that has been judged: from its source and options to its answer as a file."""

from kvfs.errors import UNEXPECTED, Failed, KvfsError
from kvfs.files.tree import Tree
from kvfs.models.model import Model
from kvfs.models.models import Models
from kvfs.models.sources import Files
from kvfs.namespace.answering import content_of, generate
from kvfs.namespace.ask import Ask
from kvfs.namespace.docket import Docket
from kvfs.namespace.evidence import SAID
from kvfs.namespace.folder import Folder
from kvfs.namespace.remarks import UNANSWERED
from kvfs.namespace.standing import Standing
from kvfs.namespace.turns import Turns
from kvfs.options import Options
from kvfs.prefixes.options_file import options_files, read_options
from kvfs.prefixes.source import text_of
from kvfs.tasks import Tasks


class Runs:
    def __init__(
        self,
        tree: Tree,
        models: Models,
        tasks: Tasks,
        docket: Docket,
        standing: Standing,
        turns: Turns,
    ) -> None:
        self._tree, self._models, self._tasks = tree, models, tasks
        self._docket, self._standing, self._turns = docket, standing, turns

    def start(self, folder: Folder, ask: Ask) -> None:
        parts, files = folder.parts, options_files(self._tree, folder.directory, ask.answer_name)
        self._standing.clear(folder, ask)
        if ask.answer_name in folder.directory.children:
            raise Failed(f"{ask.answer_name} is a directory")
        if self._tasks.stopping:
            raise Failed(UNANSWERED)
        self._docket.count_as_running(ask)
        options = read_options({name: self._tree.open.content(f) for name, f in files.items()})
        model = self._models.named(options.model, " with ".join(files))
        # As a reader would get them, with what an open handle has appended.
        opened = self._tree.open
        appended = {part: opened.content(part) for part in parts if opened[part].writers}
        context = SAID if ask.is_say else self._standing.context(folder, ask.answer_name)
        ask.sources = [text_of(parts), tuple((part.name, opened.digest(part)) for part in parts)]
        ask.model, ask.streams = model.name, options.format == "text"
        ask.judged.set()
        folder.pairs.forget(ask.answer_name)

        async def run() -> None:
            try:
                source = {p.name: appended.get(p) or await self._tree.fetch(p) for p in parts}
                await self._answer(
                    folder, ask, source, model, options.over(model.sampling), context
                )
            except (KvfsError, OSError) as error:
                self._docket.fail_with(folder, ask, error)
            finally:
                self._docket.fail(folder, ask, UNEXPECTED)

        self._tasks.spawn(run)

    async def _answer(
        self, folder: Folder, ask: Ask, source: Files, model: Model, options: Options, context: str
    ) -> None:
        cut, turn = await generate(folder, ask, source, model, options), None
        if ask.is_say and not ask.answer.done:
            turn = await self._turns.prepare(ask, source, model, cut)
        if ask.answer.done:
            return
        tree, whole = self._tree, content_of(ask.answer, model, options)
        with tree.at_once():
            if turn:
                self._turns.append(folder, ask, turn)
            ask.whole = whole
            self._docket.withdraw(folder, ask)
            file = tree.create(folder.directory, ask.answer_name, ask.access)
            tree.write(file, whole)
            self._standing.sign(file, ask, context, cut)
            tree.set_remark(ask.file, "")
        if turn and (prefix := folder.live_prefix):
            folder.store_turn(prefix.view_for(model), ask.answer.dismissed)
        self._docket.log(folder, ask, None)
        await tree.try_commit()
        ask.answer.end()
        ask.answer.dismissed.set()
