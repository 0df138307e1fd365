"""Every prefix. They follow the tree: one comes with its source, and goes a while after it."""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import trio

from kvfs.bell import Bell
from kvfs.files.node import Node
from kvfs.files.tree import Change, Tree
from kvfs.models.models import Models
from kvfs.names import CHUNKS, PIN, SOURCES
from kvfs.prefixes.log import Log
from kvfs.prefixes.prefills import Prefills
from kvfs.prefixes.prefix import Prefix
from kvfs.prefixes.source import parts_in, text_of
from kvfs.prefixes.view import View
from kvfs.store.remote import Remote
from kvfs.store.store import Store
from kvfs.tasks import Tasks

# Editors remove a file to save it, and scripts cut one short to write it in parts.
LINGER_SECONDS = 3.0


class Prefixes:
    def __init__(
        self,
        tree: Tree,
        store: Store,
        models: Models,
        tasks: Tasks,
        remote: Remote | None,
        log: Log,
        *,
        shares_auto: bool,
    ) -> None:
        self.prefills = Prefills(tree, tasks, log, self._prefilled)
        self._tree, self._store, self._models, self._tasks = tree, store, models, tasks
        self._remote, self._shares_auto = remote, shares_auto
        self._prefixes: dict[Node, Prefix] = {}
        self._texts: dict[Prefix, tuple[object, ...]] = {}
        # Those that keep an old text's state, and until when at the least if they linger.
        # That time is infinite until the change is over.
        self._restless: dict[Prefix, float | None] = {}
        self._copied_into: set[Node] = set()
        self._trimming: set[Prefix] = set()
        self._trimmed = Bell()
        notes = tree.stored_notes()
        for node in tree.root.walk():
            if parts := parts_in(node):
                self._add(parts, notes.get(node.id, b""))
            elif node.id in notes:
                tree.annotate(node, bytes)  # its source went just before a crash
        store.sweep()
        tree.follow(self._follow)

    def __iter__(self) -> Iterator[Prefix]:
        return (prefix for prefix in self._prefixes.values() if prefix.has_source)

    def get(self, directory: Node) -> Prefix | None:
        """It may have just lost its source."""
        return self._prefixes.get(directory)

    def below(self, directory: Node) -> list[Prefix]:
        return [p for p in map(self._prefixes.get, directory.walk()) if p and p.has_source]

    def share(self, view: View) -> None:
        if self._remote and (self._shares_auto or not view.prefix.in_auto):
            self._remote.share((blob.key for blob in view.blobs()), view.prefix.readers)

    def linger(self, prefix: Prefix) -> None:
        """Keep the old text's state for a while after the source has come to rest."""
        self._restless[prefix] = trio.current_time() + LINGER_SECONDS
        self._rest_soon(prefix)

    def set_copying(self, directory: Node, copying: bool) -> None:
        """While a copy goes on, it may bring the old text back."""
        (self._copied_into.add if copying else self._copied_into.discard)(directory)
        if not copying and (prefix := self.get(directory)):
            self._rest_soon(prefix)

    async def stop_lingering(self) -> None:
        """Let go of old texts now, even those that a waiting prefill could use."""
        for _ in "trim", "release":
            for prefix in list(self._restless):
                self._restless[prefix] = None
                self._rest(prefix, despite_prefills=True)
            await self._trimmed.until(lambda: not self._trimming)

    async def wind_up(self) -> None:
        """At shutdown, record the keys of every changed source so that its state is kept."""
        for prefix in list(self._restless):
            await prefix.view.measure()
        self._copied_into.clear()
        await self.stop_lingering()

    def _add(self, parts: list[Node], note: bytes = b"") -> Prefix:
        prefix = Prefix(parts, note, self._tree, self._store, self._models)
        self._prefixes[prefix.directory], self._texts[prefix] = prefix, text_of(parts)
        return prefix

    def _follow(self, change: Change) -> None:
        directory, name, node, relinked = change
        if node and node.is_directory and relinked:
            if node.exists:
                for prefix in self.below(node):
                    self.share(prefix.view)  # it may have left /auto
            elif node in self._prefixes:
                self._discard(self._prefixes[node])
        elif name in SOURCES and directory.exists:
            self._follow_source(directory)
        elif name == PIN and directory in self._prefixes:
            self._prefixes[directory].repin()

    def _follow_source(self, directory: Node) -> None:
        parts, prefix = parts_in(directory), self.get(directory)
        if prefix is None:
            if parts:
                self._restless[self._add(parts)] = None
            return
        old, self._texts[prefix] = self._texts[prefix], text_of(parts)
        if len(parts) < len(old):
            self.linger(prefix)
        if not parts:
            self.prefills.stop(prefix)
        elif old != self._texts[prefix] or parts != prefix.parts:
            prefix.rewritten(parts)
            self._restless.setdefault(prefix, None)
            self.prefills.stop_outdated(prefix)
        self._rest_soon(prefix)

    def _prefilled(self, view: View) -> None:
        self.share(view)
        self._rest(view.prefix)

    def _rest_soon(self, prefix: Prefix) -> None:
        """Not now, since whoever has changed the source may be about to prefill it."""
        if prefix in self._restless:
            self._tasks.at(0, partial(self._rest, prefix))

    def _rest(self, prefix: Prefix, *, despite_prefills: bool = False) -> None:
        """Let go of what was kept for a change, if that is over."""
        if prefix.gone:
            return
        until, now = self._restless.get(prefix), trio.current_time()
        busy = (
            (self.prefills.of(prefix) and not despite_prefills)
            or prefix.is_being_edited
            or prefix in self._trimming
        )
        if prefix.has_source and (busy or prefix.directory in self._copied_into):
            self._restless[prefix] = until and math.inf
            return
        if until == math.inf:
            until = self._restless[prefix] = now + LINGER_SECONDS
        if until and now < until:
            self._tasks.at(until, partial(self._rest, prefix))
        elif not prefix.has_source:
            self._discard(prefix)
        elif outdated := prefix.forget_old_text():
            self._trimming.add(prefix)
            self._tasks.spawn(self._trim, prefix, outdated)
        elif prefix.view.measured:  # or else its keys are recorded at shutdown
            self._restless.pop(prefix, None)

    async def _trim(self, prefix: Prefix, views: list[View]) -> None:
        """Keep only the chunks that the edited text still has, or none if it cannot be read."""
        for view in views:
            with suppress(OSError):
                await view.measure()
            if prefix.has_source and not view.measured:
                prefix.forget(view.model)
        self._trimming.remove(prefix)
        self._rest(prefix)
        self._trimmed.ring()

    def _discard(self, prefix: Prefix) -> None:
        self.prefills.stop(prefix)
        prefix.discard()
        del self._prefixes[prefix.directory], self._texts[prefix]
        self._restless.pop(prefix, None)
        self.prefills.settled.ring()
        self._tree.tell(Change(prefix.directory, CHUNKS, None, relinked=True))
