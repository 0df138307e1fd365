"""What every part of this package works with."""

import logging
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import trio
from cachetools import LRUCache

from kvfs.bell import Bell
from kvfs.files.tree import Node, Tree
from kvfs.prefixes.open_files import OpenFiles
from kvfs.prefixes.prompts import Prompts, Reading
from kvfs.runner.runner import Runner
from kvfs.store.remote import Remote
from kvfs.store.store import Store


@dataclass
class Services:
    tree: Tree
    store: Store
    runner: Runner
    prompts: Prompts
    remote: Remote | None
    share_auto: bool
    nursery: trio.Nursery
    stopping: bool = False
    readings: LRUCache[object, Reading] = field(default_factory=lambda: LRUCache(32))

    def __post_init__(self) -> None:
        # Carries each name that changed without the kernel's knowledge, with its directory.
        self._tell_changed, self.changed = trio.open_memory_channel[tuple[Node, str]](math.inf)
        self.files = OpenFiles(self.tree)
        self._tasks = 0
        self._task_ended = Bell()

    def announce(self, directory: Node, name: str) -> None:
        self._tell_changed.send_nowait((directory, name))

    def spawn(self, work: Callable[..., Awaitable[None]], *arguments: Any) -> None:
        """Start a task whose failure cannot end the daemon."""

        async def guarded() -> None:
            try:
                await work(*arguments)
            except Exception:
                logging.exception("a background task failed")
            finally:
                self._tasks -= 1
                self._task_ended.ring()

        self._tasks += 1
        self.nursery.start_soon(guarded)

    async def until_done(self) -> None:
        await self._task_ended.until(lambda: not self._tasks)

    async def try_commit(self) -> None:
        """For changes that must go ahead on a full disk. A later commit takes them along."""
        with suppress(OSError):
            await self.tree.commit()
