"""What the daemon knows about one directory, besides its prefix."""

import trio

from kvfs import names
from kvfs.files.node import Node
from kvfs.files.tree import Tree
from kvfs.namespace.ask import Ask
from kvfs.namespace.copying import Copy
from kvfs.namespace.displaced import Displaced
from kvfs.namespace.intake import Intake
from kvfs.namespace.pairs import Pairs
from kvfs.prefixes.prefills import Prefill
from kvfs.prefixes.prefix import Prefix
from kvfs.prefixes.record import Extent
from kvfs.prefixes.registry import Prefixes
from kvfs.prefixes.source import parts_in
from kvfs.prefixes.view import View
from kvfs.runner.job import Usage
from kvfs.store.index import Blob

_MOST_PROBLEMS = 200


class Folder:
    def __init__(self, directory: Node, tree: Tree, prefixes: Prefixes) -> None:
        self.directory = directory
        self.copy = Copy()
        self.intake: Intake | None = None
        self.displaced = Displaced(tree, directory)
        self.pairs = Pairs()
        self.asks: dict[str, Ask] = {}  # by the answer's name
        self.sourceless_asks: dict[str, Node] = {}
        self.problems: dict[str, str] = {}
        # The blobs that each thread with chunks/ open has listed. `rm -r` fails if one vanishes.
        self.listed: dict[int, dict[str, Blob]] = {}
        self.state_file: tuple[View, Extent, int] | None = None  # the size that it last came to
        self._tree, self._prefixes, self._prefills = tree, prefixes, prefixes.prefills

    @property
    def is_control(self) -> bool:
        return self.directory.path == names.CONTROL

    @property
    def parts(self) -> list[Node]:
        """The files of its source."""
        return parts_in(self.directory)

    @property
    def prefix(self) -> Prefix | None:
        """It outlasts its source for a moment."""
        return self._prefixes.get(self.directory)

    @property
    def live_prefix(self) -> Prefix | None:
        return self.prefix if self.parts else None

    @property
    def live_view(self) -> View | None:
        return prefix.view if (prefix := self.live_prefix) else None

    @property
    def prefill(self) -> Prefill | None:
        return self._prefills.get(self.prefix.view) if self.prefix else None

    @property
    def held_back(self) -> bool:
        """Whether a prefill is waiting for a copy to end."""
        waits = self.copy.going and self.copy.brings_state
        return waits and bool(self.prefix and not self.prefix.view.ready)

    def has_judged(self, answer: str) -> bool:
        """Whether an answer's ask is here, and waits for nothing."""
        name = names.ask_name(answer)
        waits = answer in self.asks or name in self.sourceless_asks
        return name in self.directory.children and not waits

    def set_problem(self, name: str, problem: str | None) -> None:
        """Set or clear a line of `status`."""
        self.problems.pop(name, None)
        if problem:
            self.problems[name] = problem
            if len(self.problems) > _MOST_PROBLEMS:
                del self.problems[next(iter(self.problems))]

    def forget_problems_with(self, name: str) -> None:
        """Of a source or options. One ask's own options concern no other."""
        if not name.endswith(f".{names.OPTIONS}"):
            return self.problems.clear()
        for ending in names.OPTIONS, names.ASK, names.SAY:
            self.problems.pop(name.removesuffix(names.OPTIONS) + ending, None)
        return None

    def linger(self) -> None:
        if self.prefix:
            self._prefixes.linger(self.prefix)

    async def fill(self, view: View, *, strict: bool = True, counted: bool = True) -> Usage:
        return await self._prefills.fill(view, strict=strict, counted=counted)

    def store_turn(self, view: View, reply_left: trio.Event) -> None:
        self._prefills.start(view, Prefill.after_reply(reply_left))

    def prefill_soon(self, *, unattended: bool = True) -> None:
        if (prefix := self.live_prefix) and not prefix.unknown_model:
            self._prefills.start_soon(prefix.view, unattended=unattended)

    async def take_in(self) -> None:
        """Match the blobs that have been copied in with the source, if there is one yet.

        A chunks directory without a source stays, for the source that may yet come.
        """
        if prefix := self.live_prefix:
            await prefix.view.measure()
            if self.intake:
                await self.intake.hand_over(prefix)
            if self.intake and not (self.intake.busy or self.copy.going):
                self.close_intake()

    def close_intake(self) -> None:
        if self.intake:
            self.intake.close()
            self.intake = None

    def complete_copy(self, prefix: Prefix) -> None:
        """The copier is done: compute whatever it did not bring."""
        if prefix.view.ready:
            prefix.view.record_use(Usage(reused_tokens=prefix.view.record.tokens))
            prefix.view.record.was_ready = True
            self._prefixes.share(prefix.view)
        elif not any(self._tree.open[part].rewriters for part in prefix.parts):
            self.prefill_soon()
        self._prefills.settled.ring()

    async def until_current(self, pid: int) -> None:
        """Wait for a prefill that nobody else is waiting for, so that no report is stale."""
        if not self.copy.includes(pid):
            await self._prefills.settled.until(
                lambda: not (self.held_back or (self.prefill and self.prefill.unattended))
            )
