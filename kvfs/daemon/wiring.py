"""The parts between a model and its callers: what each is handed, and the order of their stop."""

from kvfs.conversations.auto import Conversations
from kvfs.files.tree import Tree
from kvfs.models.model import Model
from kvfs.namespace.asks import Asks
from kvfs.namespace.entries.directory import TreeDirectory
from kvfs.namespace.entries.overlay import Overlay
from kvfs.namespace.folders import Folders
from kvfs.namespace.reports import Reports
from kvfs.prefixes.registry import Prefixes
from kvfs.store.store import Store
from kvfs.tasks import Tasks


class Wiring:
    def __init__(self, tree: Tree, store: Store, model: Model, tasks: Tasks) -> None:
        self._tree, self._tasks = tree, tasks
        self._prefixes = prefixes = Prefixes(tree, store, model, tasks)
        asks = Asks(tree, tasks)
        self._folders = folders = Folders(tree, prefixes, asks, tasks)
        self.conversations = Conversations(tree, store, model, prefixes, tasks)
        self.reports = Reports(store, model, prefixes, folders, asks)
        overlay = Overlay(tree, store, model.fingerprint, folders, asks, self.reports)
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
