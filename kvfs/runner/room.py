"""Jobs whose state fits the quota, but not beside what others are using. They go on in order."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

from kvfs.errors import OverQuota, Stopped
from kvfs.runner.job import Job

Attempt = Callable[[Job], Awaitable[None]]


class Room:
    """One for all models, as the quota is."""

    def __init__(self) -> None:
        self._attempts: set[Job] = set()
        self._attempts_ended = 0
        self._queue: list[Job] = []

    async def persist(self, job: Job, attempt: Attempt) -> None:
        """Raises `OverQuota` only if the job has found no room with nothing else running."""
        if not (job.request.strict and self._queue):
            with suppress(OverQuota):
                return await self._try(job, attempt)
        self._queue.append(job)
        try:
            return await self._try_in_turn(job, attempt)
        finally:
            self._queue.remove(job)
            self._wake_first()

    async def _try_in_turn(self, job: Job, attempt: Attempt) -> None:
        """Try when those that store have ended, and again each time that anything has."""
        storing, ended = {other for other in self._attempts if other.request.strict}, -1

        def may_try() -> bool:
            first = self._queue[0] is job
            return first and not self._attempts & storing and ended != self._attempts_ended

        while True:
            await job.progressed.until(lambda: job.cancelled or may_try())
            if job.cancelled:
                raise Stopped("it was interrupted")
            job.storage_error, ended = None, self._attempts_ended + 1
            try:
                return await self._try(job, attempt)
            except OverQuota:
                if not self._attempts and self._attempts_ended == ended:  # it was alone
                    raise

    async def _try(self, job: Job, attempt: Attempt) -> None:
        self._attempts.add(job)
        try:
            await attempt(job)
        finally:
            self._attempts.remove(job)
            self._attempts_ended += 1
            self._wake_first()

    def _wake_first(self) -> None:
        for job in self._queue[:1]:
            job.progressed.ring()
