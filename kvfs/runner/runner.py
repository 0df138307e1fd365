"""Runs a job from start to end: the remote, gaps in stored state, the quota, the scheduler."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import trio

from kvfs.bell import Bell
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
_RETRIES_FOR_ROOM = 20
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
        self._attempt_ended = Bell()
        self._short_of_room = trio.Lock()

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
        if not (job.strict and self._short_of_room.locked()):
            with suppress(OverQuota):
                return await self._attempt(job)
        # It fits the quota, but not beside what others are using. Such jobs go on one at a time.
        async with self._short_of_room:
            for last in [False] * _RETRIES_FOR_ROOM + [True]:
                await self._until_ended(set(self._attempts))
                job.storage_error, ended = None, self._attempts_ended
                try:
                    return await self._attempt(job)
                except OverQuota:
                    alone = not self._attempts and self._attempts_ended == ended + 1
                    if last or alone:
                        raise
        return None

    async def _until_ended(self, jobs: set[Job]) -> None:
        await self._attempt_ended.until(lambda: not self._attempts & jobs)

    async def _attempt(self, job: Job) -> None:
        self._attempts.add(job)
        try:
            with self._store.in_use(job.required) as using:
                using.touch()
                have = self._resume(job) if self._remote and job.stores else len(job.chain)
                if self._remote and len(job.chain) - have > NEAR:
                    checkpointed = self.engine.layout.checkpointed
                    await self._remote.fetch(job.chain, have, using, checkpointed=checkpointed)
                await self._compute(job)
        finally:
            self._attempts.remove(job)
            self._attempts_ended += 1
            self._attempt_ended.ring()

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
