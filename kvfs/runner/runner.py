"""Runs a job from start to end: the remote, gaps in stored state, the rota, the scheduler."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import trio

from kvfs.bell import Bell
from kvfs.engine.engine import Engine
from kvfs.errors import BadBlob, Failed, Stopped
from kvfs.runner.checkpoints import NEAR
from kvfs.runner.job import Job, Request, RunnerCounts
from kvfs.runner.room import Room
from kvfs.runner.rota import Rota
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
        self,
        engine: Engine,
        store: Store,
        remote: Remote | None,
        rota: Rota,
        room: Room,
        nursery: trio.Nursery,
    ) -> None:
        self._engine = engine
        self._nursery = nursery
        self.counts = RunnerCounts()
        self.jobs: set[Job] = set()
        self._store = store
        self._remote = remote
        self._saver = Saver(engine, store, nursery)
        self._scheduler = Scheduler(engine, store, self._saver, self.counts)
        self._rota, self._room = rota, room
        self._guest = rota.enrol(self._loaded)

    @property
    def running(self) -> int:
        return len(self._scheduler.running)

    def submit(self, request: Request, progressed: Bell | None = None) -> Job:
        self.jobs.add(job := Job(request, progressed or Bell()))
        self._nursery.start_soon(self._see_through, job)
        return job

    async def wake(self) -> None:
        async with self._rota.turn(self._guest):
            pass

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
        await self._room.persist(job, self._attempt)

    async def _attempt(self, job: Job) -> None:
        with self._store.in_use(job.required) as using:
            using.touch()
            if self._remote and job.stores and not job.cancelled:
                await self._fetch(self._remote, job, using)
            if self._is_done(job):
                return await self._compute(job)
            async with self._rota.turn(self._guest, job):
                if job.chain.fingerprint != self._engine.fingerprint:
                    raise Failed(
                        "this model's state is of another kind than was imported: try again"
                    )
                return await self._compute(job)

    async def _fetch(self, remote: Remote, job: Job, using: Hold) -> None:
        if len(job.chain) - (have := self._scheduler.at_hand(job)) > NEAR:
            final = job.request.final if self._engine.layout.checkpointed else None
            with trio.CancelScope() as job.fetching:
                await remote.fetch(job.chain, have, using, final)

    async def _compute(self, job: Job) -> None:
        chain = job.chain
        while True:
            if self._is_done(job):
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
            must_store_again = task.lost_state and not job.generation
            if task.error is None and task.goal == len(chain) and not must_store_again:
                placement = task.placement
                break
        if job.claim and placement:
            job.claim.settle(chain, placement, job.request.marks[:1])

    def _is_done(self, job: Job) -> bool:
        """Whether a job has no need of the engine."""
        only_stores = not (job.generation or job.request.state_file)
        return only_stores and all(key in self._store.index for key in job.required)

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
    async def _loaded(self) -> AsyncIterator[None]:
        try:
            await self._engine.start()
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._scheduler.run_forever)
                yield
                nursery.cancel_scope.cancel()
        finally:
            await self._engine.stop()
