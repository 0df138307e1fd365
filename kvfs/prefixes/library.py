"""All the prefixes of a mount: their start, their upkeep and their shutdown."""

import os
import stat
from contextlib import suppress
from typing import NamedTuple

import trio

from kvfs.errors import Stopped
from kvfs.files.tree import Access
from kvfs.prefixes.asks import Asks
from kvfs.prefixes.conversations import Conversations
from kvfs.prefixes.folders import Folders
from kvfs.prefixes.names import CONTROL
from kvfs.prefixes.prefix import Prefix
from kvfs.prefixes.reports import Reports
from kvfs.prefixes.services import Services

_TICK_SECONDS = 0.1
_COMMIT_SECONDS = 1.0  # for changes that no caller waits for, such as times of use
_SCRUBBING_SHARE = 0.01  # of the time, since it takes longer the larger the database is


class Space(NamedTuple):
    total: int
    free: int


class Library:
    def __init__(self, services: Services) -> None:
        tree = services.tree
        if CONTROL not in tree.root.children:
            tree.create(tree.root, CONTROL, Access(stat.S_IFDIR | 0o755, os.getuid(), os.getgid()))
        self.services = services
        self.asks = Asks(services)
        self.folders = Folders(services, self.asks)
        self.conversations = Conversations(services, self.folders)
        self.reports = Reports(services, self.asks)
        services.store.sweep()

    @property
    def space(self) -> Space:
        store = self.services.store
        return Space(store.quota, store.quota - store.used_bytes)

    async def keep_house(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._commit_forever)
            nursery.start_soon(self._scrub_forever)
            nursery.start_soon(self._follow_evictions)
            while True:
                await trio.sleep(_TICK_SECONDS)
                self.folders.tick()

    async def stop_work(self) -> None:
        """End all work at its next step, and store what it has finished."""
        services, reason = self.services, Stopped("kvfs is stopping")
        services.stopping = True
        for answer in self.conversations.answers:
            answer.end(reason)
        self.folders.stop()
        await services.until_done()

    async def close(self) -> None:
        """Call once nothing can reach the library any more."""
        await self.stop_work()
        await self.folders.wind_up()
        await self.services.tree.close()

    async def _commit_forever(self) -> None:
        while True:
            await trio.sleep(_COMMIT_SECONDS)
            await self.services.try_commit()

    async def _scrub_forever(self) -> None:
        seconds = 0.0
        while True:
            await trio.sleep(max(_COMMIT_SECONDS, seconds / _SCRUBBING_SHARE))
            started = trio.current_time()
            with suppress(OSError):
                await self.services.tree.scrub()
            seconds = trio.current_time() - started

    async def _follow_evictions(self) -> None:
        async for owner in self.services.store.evicted:
            assert isinstance(owner, Prefix)
            self.conversations.evicted(owner)
