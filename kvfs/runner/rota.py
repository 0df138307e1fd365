"""Whose turn it is to be loaded.

A model is loaded when a job needs it. If there is no room, another makes way: an idle one before a
busy one, and the least recently used first. It finishes every job that it has let in. Loading is
dear, so it also has a turn in which it lets in new jobs, and waits a moment for a caller's next.
"""

import math
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field
from enum import Enum, auto

import trio

from kvfs.bell import Bell
from kvfs.errors import Stopped
from kvfs.runner.job import Job

LEAST_TURN_SECONDS, LEAST_GRACE_SECONDS = 2, 0.1
_LOADS_A_TURN = 4  # so that swapping takes a fifth of the time at the most


class _Phase(Enum):
    OUT = auto()
    LOADING = auto()
    IN = auto()
    LEAVING = auto()


@dataclass(eq=False)
class _Ticket:
    bell: Bell
    goes_on: bool
    arrived: float = field(default_factory=trio.current_time)
    admitted: bool = False
    error: Exception | None = None


@dataclass(eq=False)
class Guest:
    """One model's place in the rota."""

    loaded: Callable[[], AbstractAsyncContextManager[None]]
    phase: _Phase = _Phase.OUT
    waiting: list[_Ticket] = field(default_factory=list)  # the oldest first
    jobs: int = 0
    since: float = 0.0
    used: float = 0.0
    load_seconds: float = 0.0
    dismissed: bool = False
    yielding: bool = False  # it lets in only work that belongs to an earlier job

    @property
    def turn(self) -> float:
        return max(LEAST_TURN_SECONDS, _LOADS_A_TURN * self.load_seconds)

    @property
    def grace(self) -> float:
        return max(LEAST_GRACE_SECONDS, self.load_seconds / _LOADS_A_TURN)

    def admit(self, tickets: list[_Ticket]) -> None:
        for ticket in tickets:
            ticket.admitted, self.used = True, trio.current_time()
            ticket.bell.ring()
        self.jobs += len(tickets)
        self.waiting = [ticket for ticket in self.waiting if not ticket.admitted]


class Rota:
    def __init__(self, nursery: trio.Nursery, most: float, idle_seconds: float) -> None:
        """Either limit may be infinite."""
        self._nursery, self._most, self._idle_seconds = nursery, most, idle_seconds
        self._guests: list[Guest] = []
        self._changed = Bell()
        self._alarm = trio.CancelScope()
        nursery.start_soon(self._keep_time)

    def enrol(self, loaded: Callable[[], AbstractAsyncContextManager[None]]) -> Guest:
        self._guests.append(Guest(loaded))
        return self._guests[-1]

    @asynccontextmanager
    async def turn(self, guest: Guest, job: Job | None = None) -> AsyncIterator[None]:
        """The model stays loaded inside this. Raises if it cannot be, or the job is cancelled."""
        ticket = _Ticket(job.progressed, job.request.goes_on) if job else _Ticket(Bell(), False)
        guest.waiting.append(ticket)
        try:
            self._decide()
            await ticket.bell.until(
                lambda: ticket.admitted or ticket.error or (job and job.cancelled)
            )
            if not ticket.admitted:
                raise ticket.error or Stopped("it was interrupted")
            yield
        finally:
            if ticket.admitted:
                guest.jobs, guest.used = guest.jobs - 1, trio.current_time()
            elif not ticket.error:
                guest.waiting.remove(ticket)
            self._decide()

    async def sleep(self) -> None:
        """Returns when each model that is loaded has finished its jobs, and has left."""
        for guest in self._guests:
            guest.dismissed = guest.phase is not _Phase.OUT
        self._decide()
        await self._changed.until(lambda: not any(guest.dismissed for guest in self._guests))

    def _decide(self) -> None:
        present = [guest for guest in self._guests if guest.phase is not _Phase.OUT]
        queue = [guest for guest in self._guests if guest.phase is _Phase.OUT and guest.waiting]
        queue.sort(key=lambda guest: guest.waiting[0].arrived)
        while queue and len(present) < self._most:
            present.append(newcomer := queue.pop(0))
            newcomer.phase = _Phase.LOADING
            self._nursery.start_soon(self._host, newcomer)
        rivals = dict(zip(sorted(present, key=_order_of_leaving), queue, strict=False))
        loaded = (guest for guest in present if guest.phase is _Phase.IN)
        alarms = [self._review(guest, rivals.get(guest)) for guest in loaded]
        self._alarm.deadline = min(alarms, default=math.inf)

    def _review(self, guest: Guest, rival: Guest | None) -> float:
        """Let jobs in, or send the model away. Returns when to look again."""
        now = trio.current_time()
        turn_ends = max(rival.waiting[0].arrived, guest.since) + guest.turn if rival else math.inf
        guest.yielding = guest.dismissed or now >= turn_ends
        guest.admit([ticket for ticket in guest.waiting if ticket.goes_on or not guest.yielding])
        patience = 0 if rival or guest.dismissed else self._idle_seconds
        leaves = math.inf if guest.jobs else guest.used + max(patience, guest.grace)
        if now >= leaves:
            guest.phase = _Phase.LEAVING
            self._changed.ring()
        return min((time for time in (turn_ends, leaves) if time > now), default=math.inf)

    async def _host(self, guest: Guest) -> None:
        began = trio.current_time()
        try:
            async with guest.loaded():
                guest.phase, guest.since = _Phase.IN, trio.current_time()
                guest.used, guest.load_seconds = guest.since, guest.since - began
                guest.admit(guest.waiting)
                self._decide()
                await self._changed.until(lambda: guest.phase is _Phase.LEAVING)
        except Exception as error:
            if guest.phase is not _Phase.LOADING:
                raise
            failed, guest.waiting = guest.waiting, []
            for ticket in failed:
                ticket.error = error
                ticket.bell.ring()
        guest.phase, guest.dismissed, guest.yielding = _Phase.OUT, False, False
        self._changed.ring()
        self._decide()

    async def _keep_time(self) -> None:
        while True:
            with self._alarm:
                await trio.sleep_forever()
            self._alarm = trio.CancelScope()
            self._decide()


def _order_of_leaving(guest: Guest) -> tuple[bool, bool, bool, float]:
    busy = bool(guest.jobs) or guest.phase is _Phase.LOADING
    return guest.phase is not _Phase.LEAVING, busy, not guest.yielding, guest.used
