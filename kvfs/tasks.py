"""Work that goes on in the background, and whose failure cannot end the daemon."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any

import trio

from kvfs.bell import Bell


class Tasks:
    def __init__(self, nursery: trio.Nursery) -> None:
        self.stopping = False  # once it is set, nothing new may be begun
        self._nursery = nursery
        self._count = 0
        self._ended = Bell()

    def spawn(self, work: Callable[..., Awaitable[object]], *arguments: Any) -> None:
        """Start work that a shutdown waits for."""

        async def counted() -> None:
            try:
                await _guarded(work, *arguments)
            finally:
                self._count -= 1
                self._ended.ring()

        self._count += 1
        self._nursery.start_soon(counted)

    def repeat(self, work: Callable[[], Awaitable[object]]) -> None:
        """Do something again and again until the daemon exits. It must wait at its start."""

        async def forever() -> None:
            while True:
                await _guarded(work)

        self._nursery.start_soon(forever)

    def at(self, deadline: float, act: Callable[[], object]) -> None:
        """Act at a time on trio's clock, unless the daemon has exited by then."""

        async def later() -> None:
            await trio.sleep_until(deadline)
            act()

        self._nursery.start_soon(_guarded, later)

    async def until_done(self) -> None:
        await self._ended.until(lambda: not self._count)


async def _guarded(work: Callable[..., Awaitable[object]], *arguments: Any) -> None:
    try:
        await work(*arguments)
    except Exception:
        logging.exception("a background task failed")
