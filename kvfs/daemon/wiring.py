"""The parts between the store and its callers: what each is handed, and the order of their stop."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import trio

from kvfs.conversations.auto import Conversations
from kvfs.engine.engine import Engine
from kvfs.engine.profile import Profile
from kvfs.files.tree import Tree
from kvfs.models.clocks import Clocks
from kvfs.models.model import Model
from kvfs.models.models import Models
from kvfs.models.preset import Preset
from kvfs.namespace.asks import Asks
from kvfs.namespace.commands import Commands
from kvfs.namespace.entries.directory import TreeDirectory
from kvfs.namespace.entries.overlay import Overlay
from kvfs.namespace.folders import Folders
from kvfs.namespace.reports import Reports
from kvfs.prefixes.log import Log
from kvfs.prefixes.registry import Prefixes
from kvfs.runner.room import Room
from kvfs.runner.rota import Rota
from kvfs.runner.runner import Runner
from kvfs.store.remote import Remote
from kvfs.store.store import Store
from kvfs.tasks import Tasks

_IDLE_HELPER_SECONDS = 2


def wire_models(
    parts: Sequence[tuple[Preset, Profile, Engine]],
    store: Store,
    remote: Remote | None,
    rota: Rota,
    memo: Mapping[str, Any],
    nursery: trio.Nursery,
) -> Models:
    room, clocks, models = Room(), Clocks(), list[Model]()
    for preset, profile, engine in parts:
        runner = Runner(engine, store, remote, rota, room, nursery)
        model = Model(preset, profile, engine, runner, store, clocks)
        model.is_twin = any(earlier.file == model.file for earlier in models)
        models.append(model)
        Tasks(nursery).repeat(partial(model.dismiss_idle_helpers, _IDLE_HELPER_SECONDS))
    return Models(models, store, rota, clocks, memo)


class Wiring:
    def __init__(
        self,
        tree: Tree,
        store: Store,
        remote: Remote | None,
        models: Models,
        tasks: Tasks,
        stop: Callable[[], None],
        *,
        shares_auto: bool,
    ) -> None:
        self._tree, self._tasks, self.models = tree, tasks, models
        log = Log()
        prefixes = Prefixes(tree, store, models, tasks, remote, log, shares_auto=shares_auto)
        self._prefixes = prefixes
        asks = Asks(tree, models, store, tasks, log)
        self._folders = folders = Folders(tree, prefixes, asks, tasks)
        self.conversations = Conversations(tree, store, models, prefixes, tasks, log)
        self.reports = Reports(store, remote, models, prefixes, folders, asks)
        commands = Commands(models, stop)
        overlay = Overlay(tree, store, models, folders, asks.docket, self.reports, commands, log)
        self.root = TreeDirectory(tree, folders, overlay, tree.root)
        tasks.repeat(tree.commit_soon)
        tasks.repeat(tree.scrub_soon)

    async def stop_work(self) -> None:
        """End all work at its next step, and store what it has finished."""
        self._tasks.stopping = True
        self.conversations.stop()
        self._folders.stop()
        self._prefixes.prefills.stop_all()
        await self._tasks.until_done()

    async def close(self) -> None:
        """Call once no caller is left."""
        await self.stop_work()
        await self._folders.wind_up()
        await self._prefixes.wind_up()
        await self._tree.close()
