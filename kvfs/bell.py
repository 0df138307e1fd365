"""Waiting for shared state to change."""

from collections.abc import Callable

import trio


class Bell:
    """Whoever changes the state rings; waiters then look again."""

    def __init__(self) -> None:
        self._waiters = trio.lowlevel.ParkingLot()

    def ring(self) -> None:
        self._waiters.unpark_all()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._waiters.park()
