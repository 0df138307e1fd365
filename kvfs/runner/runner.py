"""Runs a job from start to end: the remote, gaps in stored state, the quota, the scheduler."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import trio

from kvfs.bell import Bell
from kvfs.engine.engine import Engine
from kvfs.errors import BadBlob, OverQuota, Stopped
from kvfs.runner.checkpoints import NEAR
from kvfs.runner.job import Job, Request, RunnerCounts
from kvfs.runner.saving import Saver
from kvfs.runner.scheduler import Scheduler
from kvfs.runner.task import Task
from kvfs.store.blob import blob_size
from kvfs.store.holds import Hold
from kvfs.store.keys import Key
from kvfs.store.remote import Remote
from kvfs.store.store import Store
from kvfs.tokens import TOKEN_BYTES

_STATE_FILE_HEADER = 12


class Runner:
    def __init__(
        self, engine: Engine, store: Store, remote: Remote | None, nursery: trio.Nursery
    ) -> None:
        self._engine = engine
        self._nursery = nursery
        self.counts = RunnerCounts()
        self.jobs: set[Job] = set()
        self._store = store
        self._remote = remote
        self._saver = Saver(engine, store, nursery)
        self._scheduler = Scheduler(engine, store, self._saver, self.counts)
        self._attempts: set[Job] = set()
        self._attempts_ended = 0
        self._short_of_room: list[Job] = []

    @property
    def running(self) -> int:
        return len(self._scheduler.running)

    def submit(self, request: Request, progressed: Bell | None = None) -> Job:
        self.jobs.add(job := Job(request, progressed or Bell()))
        self._nursery.start_soon(self._see_through, job)
        return job

    def required(self, request: Request) -> dict[Key, int]:
        """The blobs that make a text fully cached, with the sizes that they will have."""
        layout, chain, final = self._engine.layout, request.chain, request.final
        if not chain.chunks:
            return {}
        overhead = blob_size(chain.fingerprint, chain.chunks[-1]._replace(tokens=b""), 1)
        sizes = {
            key: overhead + len(label.tokens) + layout.chunk_size(label.end - label.start)
            for key, label in zip(chain.keys, chain.chunks, strict=True)
        }
        if layout.checkpointed and final:
            label = chain.checkpoint(final)
            sizes[label.key] = overhead + len(label.tokens) + layout.checkpoint_size(final)
        return sizes

    def state_file_size(self, length: int) -> int:
        """A close upper bound."""
        layout = self._engine.layout
        state = layout.chunk_size(length) + layout.checkpoint_size(length)
        return _STATE_FILE_HEADER + TOKEN_BYTES * length + state

    def stake_out(self, request: Request) -> None:
        """Make a request's claim hold what it will store, and the checkpoints that it can reuse."""
        assert request.claim is not None
        on_the_way = self._store.index.checkpoints(request.chain).values()
        wanted = {*self.required(request), *(blob.key for blob in on_the_way)}
        request.claim.follow(request.chain, wanted)

    async def _see_through(self, job: Job) -> None:
        request, usage, started = job.request, job.usage, time.monotonic()
        try:
            with job.resources:
                await self._run(job)
        except Exception as error:
            job.error = error
        self.jobs.remove(job)
        usage.seconds = time.monotonic() - started
        usage.finish_reason = request.generation.finish_reason if request.generation else None
        if request.after:
            usage.after(request.after)
        self.counts.reused_tokens += request.counted * usage.reused_tokens
        job.done = True
        job.progressed.ring()

    async def _run(self, job: Job) -> None:
        job.required = self.required(job.request)
        if job.claim:
            job.claim.touch()
        if job.request.strict:
            self._store.check_fits(job.required)
        if not (job.request.strict and self._short_of_room):
            with suppress(OverQuota):
                return await self._attempt(job)
        # It fits the quota, but not beside what others are using. Such jobs go on in order.
        self._short_of_room.append(job)
        try:
            return await self._run_in_turn(job)
        finally:
            self._short_of_room.remove(job)
            self._wake_those_short_of_room()

    async def _run_in_turn(self, job: Job) -> None:
        """Try when those that store have ended, and again each time that anything has."""
        storing, ended = {other for other in self._attempts if other.request.strict}, -1

        def may_try() -> bool:
            first = self._short_of_room[0] is job
            return first and not self._attempts & storing and ended != self._attempts_ended

        while True:
            await job.progressed.until(lambda: job.cancelled or may_try())
            if job.cancelled:
                raise Stopped("it was interrupted")
            job.storage_error, ended = None, self._attempts_ended + 1
            try:
                return await self._attempt(job)
            except OverQuota:
                if not self._attempts and self._attempts_ended == ended:  # it was alone
                    raise

    def _wake_those_short_of_room(self) -> None:
        for job in self._short_of_room[:1]:
            job.progressed.ring()

    async def _attempt(self, job: Job) -> None:
        self._attempts.add(job)
        try:
            with self._store.in_use(job.required) as using:
                using.touch()
                if self._remote and job.stores and not job.cancelled:
                    await self._fetch(self._remote, job, using)
                await self._compute(job)
        finally:
            self._attempts.remove(job)
            self._attempts_ended += 1
            self._wake_those_short_of_room()

    async def _fetch(self, remote: Remote, job: Job, using: Hold) -> None:
        if len(job.chain) - (have := self._scheduler.at_hand(job)) > NEAR:
            final = job.request.final if self._engine.layout.checkpointed else None
            with trio.CancelScope() as job.fetching:
                await remote.fetch(job.chain, have, using, final)

    async def _compute(self, job: Job) -> None:
        chain, index = job.chain, self._store.index
        while True:
            if not (job.generation or job.request.state_file) and all(
                key in index for key in job.required
            ):
                job.usage.reused_tokens += len(chain) - job.position
                placement = self._saver.placement(job, len(chain) + 1, set())
                break
            task = Task(job, self._end_of_gap(job))
            with suppress(BadBlob):  # the blob is gone now, so the next plan avoids it
                await self._scheduler.perform(task)
            if job.request.strict and job.storage_error:
                raise job.storage_error
            if job.cancelled:
                raise Stopped("it was interrupted")
            if (
                task.error is None
                and task.goal == len(chain)
                and (job.generation or not task.lost_state)
            ):
                placement = task.placement
                break
        if job.claim and placement:
            job.claim.settle(chain, placement, job.request.marks[:1])

    def _end_of_gap(self, job: Job) -> int:
        """Where stored chunks take up again after the first missing one, or else the end."""
        chain, index = job.chain, self._store.index
        missing = False
        for key, label in zip(chain.keys, chain.chunks, strict=True):
            if missing and key in index and job.stores and label.start > job.position:
                return label.start
            missing |= key not in index
        return len(chain)


@asynccontextmanager
async def open_runner(engine: Engine, store: Store, remote: Remote | None) -> AsyncIterator[Runner]:
    async with trio.open_nursery() as nursery:
        runner = Runner(engine, store, remote, nursery)
        nursery.start_soon(runner._scheduler.run_forever)
        yield runner
        nursery.cancel_scope.cancel()
