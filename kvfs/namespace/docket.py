"""The asks that are pending, how many may be, and the ways in which one ends."""

from collections.abc import Callable

from kvfs.errors import BadInput, Failed, KvfsError, Overloaded, Stopped, describe
from kvfs.files.tree import Tree
from kvfs.names import ASK, MAX_PENDING_ASKS, SAY, is_say
from kvfs.namespace.ask import Ask
from kvfs.namespace.folder import Folder
from kvfs.namespace.remarks import REFUSED
from kvfs.namespace.standing import Standing
from kvfs.prefixes.log import Log

TOO_MANY = f"{MAX_PENDING_ASKS} asks are pending: try again when some are done"


class Docket:
    def __init__(
        self, tree: Tree, standing: Standing, log: Log, say_ended: Callable[[Folder], None]
    ) -> None:
        self._tree, self._standing, self._log, self._say_ended = tree, standing, log, say_ended
        self._pending: set[Ask] = set()
        self._copied: set[Ask] = set()  # these count against the limit only once they run

    @property
    def count(self) -> int:
        return len(self._pending | self._copied)

    @property
    def is_full(self) -> bool:
        return len(self._pending) >= MAX_PENDING_ASKS

    def enter(self, folder: Folder, ask: Ask) -> None:
        folder.asks[ask.answer_name] = ask
        (self._copied if ask.copied else self._pending).add(ask)

    def count_as_running(self, ask: Ask) -> None:
        if ask not in self._pending and self.is_full:
            raise Overloaded(TOO_MANY)
        self._pending.add(ask)

    def withdraw(self, folder: Folder, ask: Ask) -> None:
        if folder.asks.get(ask.answer_name) is ask:
            del folder.asks[ask.answer_name]
        self._pending.discard(ask)
        self._copied.discard(ask)
        if ask.is_say:
            self._say_ended(folder)

    def end(
        self, folder: Folder, ask: Ask, error: Exception | None = None, *, judged: bool = True
    ) -> None:
        self.withdraw(folder, ask)
        if judged and not ask.judged.is_set():
            folder.pairs.forget(ask.answer_name)
        ask.judged.set()
        ask.answer.end(error)

    def fail(self, folder: Folder, ask: Ask, cause: str, error: Exception | None = None) -> None:
        """The answer goes, and its readers get an error."""
        if ask.answer.done:
            return
        self.log(folder, ask, error or Stopped(cause))
        with self._tree.at_once():
            if not ask.judged.is_set():
                self._standing.clear(folder, ask)
            self._tree.set_remark(ask.file, cause)
            self.end(folder, ask, Failed(cause))

    def fail_with(self, folder: Folder, ask: Ask, error: Exception) -> None:
        """Bad input's cause can quote another file, so it is not stored with the ask."""
        if isinstance(error, BadInput) and not ask.answer.done:
            folder.set_problem(ask.name, describe(error))
        self.fail(folder, ask, REFUSED if isinstance(error, BadInput) else describe(error), error)

    def refuse(self, folder: Folder, name: str, error: KvfsError) -> KvfsError:
        """A write that never became an ask."""
        folder.set_problem(name, describe(error))
        self._log.add(SAY if is_say(name) else ASK, folder.directory, name, error=error)
        return error

    def log(self, folder: Folder, ask: Ask, error: Exception | None) -> None:
        kind = SAY if ask.is_say else ASK
        self._log.add(kind, folder.directory, ask.name, ask.model, ask.answer.job, error)
