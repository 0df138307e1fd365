"""Adding a say and its answer to their source, whole or not at all."""

from typing import NamedTuple

from kvfs.errors import Failed, TooLarge
from kvfs.files.tree import Tree
from kvfs.models.model import Model
from kvfs.models.prompts import Prompts, Reading
from kvfs.models.sources import Files, with_turn
from kvfs.names import MAX_FILE_BYTES
from kvfs.namespace.ask import Ask
from kvfs.namespace.folder import Folder
from kvfs.prefixes.source import text_of
from kvfs.runner.job import Request
from kvfs.sizes import format_size
from kvfs.store.store import Store


class Turn(NamedTuple):
    """The file of a source that has changed."""

    name: str
    data: bytes


class Turns:
    def __init__(self, tree: Tree, store: Store) -> None:
        self._tree, self._store = tree, store

    async def prepare(self, say: Ask, source: Files, model: Model, cut: str) -> Turn:
        """Raises if the longer source could not be kept ready."""
        if cut == "ctx_size":
            raise Failed(
                "the turn does not fit the context: shorten the source, or raise --ctx-size"
            )

        def read(prompts: Prompts) -> tuple[Turn, Reading]:
            assert say.question is not None
            turn = Turn(*with_turn(source, say.question, say.answer.reply.message()))
            if len(turn.data) > MAX_FILE_BYTES:
                raise TooLarge(f"{turn.name} may hold at most {format_size(MAX_FILE_BYTES)}")
            return turn, prompts.source({**source, turn.name: turn.data})

        turn, reading = await model.prompt(read)
        self._store.check_fits(model.runner.required(Request(reading.chain, margin=reading.margin)))
        return turn

    def append(self, folder: Folder, say: Ask, turn: Turn) -> None:
        """Call it within the tree's `at_once`."""
        tree, directory, parts = self._tree, folder.directory, folder.parts
        if edited := [part.name for part in parts if tree.open[part].writable]:
            raise Failed(f"{edited[0]} is open for writing: close it, and say it again")
        access = say.access._replace(mode=say.access.mode & (parts[-1].access.mode | ~0o077))
        if old := directory.children.get(turn.name):
            if old not in parts:
                raise Failed(f"{turn.name} is a directory")
            access = old.access
            tree.remove(old)  # whoever is reading it keeps the last turn, whole
        tree.write(tree.create(directory, turn.name, access), turn.data)
        for ask in folder.asks.values():
            ask.sources.append(text_of(folder.parts))
        if directory.children.get(say.name) is say.file:
            tree.remove(say.file)


def say_in_the_way(folder: Folder, say: Ask) -> str | None:
    """One that runs, or that was written whole before this one."""
    for ask in folder.asks.values():
        if ask.is_say and ask is not say and ask.question is not None:
            earlier = (ask.written, ask.serial) < (say.written, say.serial)
            if ask.judged.is_set() or earlier:
                return f"{ask.name} to end"
    return None
