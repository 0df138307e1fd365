"""Runs a job from start to end: the remote, gaps in stored state, the quota, the scheduler."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import trio

from kvfs.chat.reply import Reply
from kvfs.engine.engine import Engine
from kvfs.errors import BadBlob, BadInput, OverQuota, Stopped, TooLong
from kvfs.options import Options
from kvfs.runner.checkpoints import NEAR
from kvfs.runner.generation import Generation
from kvfs.runner.job import Job, RunnerCounts
from kvfs.runner.saving import Saver
from kvfs.runner.scheduler import Scheduler
from kvfs.runner.task import Task
from kvfs.store.blob import blob_size
from kvfs.store.keys import Chain, Key
from kvfs.store.remote import Remote
from kvfs.store.store import Store
from kvfs.tokens import TOKEN_BYTES, Tokens

# A patient job with more to compute than this waits for the engine to be idle, but not forever.
_TRIVIAL_TOKENS = 32
_PATIENCE_SECONDS = 5
_QUIET_SECONDS = 0.02
_STATE_FILE_HEADER = 12


class Runner:
    def __init__(
        self, engine: Engine, store: Store, remote: Remote | None, nursery: trio.Nursery
    ) -> None:
        self.engine = engine
        self.counts = RunnerCounts()
        self.jobs: set[Job] = set()
        self._store = store
        self._remote = remote
        self._saver = Saver(engine, store, nursery)
        self.scheduler = Scheduler(engine, store, self._saver, self.counts)
        self._attempts: set[Job] = set()
        self._attempts_ended = 0
        self._short_of_room: list[Job] = []

    def chain(self, tokens: Tokens) -> Chain:
        return Chain(self._store.fingerprint, tokens)

    def check_length(self, tokens: Tokens, *, answer: bool = False) -> None:
        size = self.engine.model.context_size
        if len(tokens) + answer > size:
            raise TooLong(
                f"the prompt has {len(tokens)} tokens and the context holds {size}"
                f"{', answer included' if answer else ''}: shorten it, or raise --ctx-size"
            )

    def generation(self, tokens: Tokens, options: Options, reply: Reply) -> Generation:
        """Check a request and set up its sampling. Any thread may call this."""
        if not len(tokens):
            raise BadInput("the prompt is empty")
        self.check_length(tokens, answer=True)
        model = self.engine.model
        return Generation(self.engine.vocabulary, options, reply, model.context_size - len(tokens))

    def required(self, job: Job) -> dict[Key, int]:
        """The blobs that make a job's text fully cached, with the sizes that they will have."""
        layout, chain = self.engine.layout, job.chain
        if not chain.chunks:
            return {}
        overhead = blob_size(self._store.fingerprint, chain.chunks[-1]._replace(tokens=b""), 1)
        sizes = {
            key: overhead + len(label.tokens) + layout.chunk_size(label.end - label.start)
            for key, label in zip(chain.keys, chain.chunks, strict=True)
        }
        if layout.checkpointed and job.final:
            label = chain.checkpoint(job.final)
            sizes[label.key] = overhead + len(label.tokens) + layout.checkpoint_size(job.final)
        return sizes

    def state_file_size(self, length: int) -> int:
        """A close upper bound."""
        layout = self.engine.layout
        state = layout.chunk_size(length) + layout.checkpoint_size(length)
        return _STATE_FILE_HEADER + TOKEN_BYTES * length + state

    def claim(self, job: Job) -> None:
        """Make a job's claim hold what it will store, and the checkpoints that it can reuse."""
        assert job.claim is not None
        on_the_way = self._store.index.checkpoints(job.chain).values()
        job.claim.follow(job.chain, {*self.required(job), *(blob.key for blob in on_the_way)})

    async def run(self, job: Job) -> None:
        """Stop it with `Job.cancel`, not with a cancel scope, so that finished work is kept."""
        started = time.monotonic()
        self.jobs.add(job)
        try:
            await self._run(job)
        finally:
            self.jobs.remove(job)
            job.report.seconds = time.monotonic() - started
            job.report.finish_reason = job.generation.finish_reason if job.generation else None

    async def _run(self, job: Job) -> None:
        job.required = self.required(job)
        if job.claim:
            job.claim.hold.touch()
        if job.strict:
            self._store.check_fits(job.required)
        if job.patient and len(job.chain) - self._resume(job) > _TRIVIAL_TOKENS:
            await self._until_quiet()
        if not (job.strict and self._short_of_room):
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
        storing, ended = {other for other in self._attempts if other.strict}, -1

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
                have = self._resume(job) if self._remote and job.stores else len(job.chain)
                if self._remote and len(job.chain) - have > NEAR:
                    final = job.final if self.engine.layout.checkpointed else None
                    await self._remote.fetch(job.chain, have, using, final)
                await self._compute(job)
        finally:
            self._attempts.remove(job)
            self._attempts_ended += 1
            self._wake_those_short_of_room()

    async def _compute(self, job: Job) -> None:
        chain, index = job.chain, self._store.index
        while True:
            if not (job.generation or job.state_file) and all(key in index for key in job.required):
                job.report.reused_tokens += len(chain) - job.position
                placement = self._saver.placement(job, len(chain) + 1, set())
                break
            task = Task(job, self._end_of_gap(job))
            with suppress(BadBlob):  # the blob is gone now, so the next plan avoids it
                await self.scheduler.perform(task)
            if job.strict and job.storage_error:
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
            job.claim.settle(chain, placement, job.marks[:1])

    def _end_of_gap(self, job: Job) -> int:
        """Where stored chunks take up again after the first missing one, or else the end."""
        chain, index = job.chain, self._store.index
        missing = False
        for key, label in zip(chain.keys, chain.chunks, strict=True):
            if missing and key in index and job.stores and label.start > job.position:
                return label.start
            missing |= key not in index
        return len(chain)

    def _resume(self, job: Job) -> int:
        return self.scheduler.seating.plan(Task(job, len(job.chain)))[0].resume

    async def _until_quiet(self) -> None:
        with trio.move_on_after(_PATIENCE_SECONDS):
            steps = None
            while steps != self.counts.engine_steps:
                await self.scheduler.until_idle()
                steps = self.counts.engine_steps
                await trio.sleep(_QUIET_SECONDS)


@asynccontextmanager
async def open_runner(engine: Engine, store: Store, remote: Remote | None) -> AsyncIterator[Runner]:
    async with trio.open_nursery() as nursery:
        runner = Runner(engine, store, remote, nursery)
        nursery.start_soon(runner.scheduler.run_forever)
        yield runner
        nursery.cancel_scope.cancel()
