"""Giving a task a sequence that holds as much of its prompt as can be had without computing."""

import time

from kvfs.engine.engine import Engine
from kvfs.engine.messages import NoRoom, Unusable
from kvfs.errors import BadBlob
from kvfs.runner.job import RunnerCounts
from kvfs.runner.misses import explain
from kvfs.runner.plan import Plan, plan_reuse
from kvfs.runner.sequences import Sequence, Sequences
from kvfs.runner.task import Task
from kvfs.store.index import Blob
from kvfs.store.keys import CHUNK_TOKENS, Kind, chunk_start
from kvfs.store.store import Store


class Seating:
    def __init__(self, engine: Engine, store: Store, counts: RunnerCounts) -> None:
        self.sequences = Sequences(engine.sequences)
        self._engine = engine
        self._store = store
        self._counts = counts

    def plan(self, task: Task) -> tuple[Plan, list[Blob]]:
        """The plan, and the blobs that it reads."""
        job, index, tokens = task.job, self._store.index, task.tokens
        match = index.match(job.chain)
        checkpoints = index.checkpoints(job.chain) if self._engine.layout.checkpointed else None
        limit = len(tokens) - (task.due_generation is not None)  # saved state has no logits
        final = job.request.final
        if checkpoints is not None and job.stores and final and final not in checkpoints:
            limit = min(limit, final)
        residents = self.sequences.residents(tokens, match.length)
        plan = plan_reuse(limit, residents, match.length, checkpoints)
        blobs = []
        if plan.kept < plan.resume:
            blobs = match.chunks[plan.kept // CHUNK_TOKENS : -(-plan.resume // CHUNK_TOKENS)]
        if checkpoints and plan.checkpoint:
            blobs.append(checkpoints[plan.resume])
        return plan, blobs

    async def seat(self, task: Task) -> Plan:
        """Raises `NoRoom` if running tasks have the cells, and `BadBlob` on finding damage."""
        while True:
            plan, blobs = self.plan(task)
            sequence = self.sequences.choose(plan)
            sequence.forget()
            sequence.busy = True
            try:
                with self._store.in_use(blob.key for blob in blobs) as reading:
                    reading.touch()
                    await self._carry_out(plan, sequence, blobs)
            except Unusable as failure:
                await self.vacate(sequence)
                if failure.damaged or not await self._make_room():
                    self._store.discard_damaged(next(b for b in blobs if b.key == failure.key))
                    task.job.met_damage = True
                    raise BadBlob from None
            except OSError:
                await self.vacate(sequence)
                raise
            else:
                self._account(task, sequence, plan)
                return plan

    async def vacate(self, sequence: Sequence) -> None:
        sequence.forget()
        sequence.busy = False
        await self._engine.run(self._engine.worker.drop, sequence.id)

    async def drop_idle(self) -> bool:
        if idle := self.sequences.oldest_idle():
            await self.vacate(idle)
        return idle is not None

    def forget_all(self) -> None:
        self.sequences = Sequences(self._engine.sequences)

    async def _make_room(self) -> bool:
        """False if the context was empty already, so that a refused blob must be malformed."""
        if await self.drop_idle():
            return True
        if any(sequence.busy for sequence in self.sequences.all):
            raise NoRoom
        return False

    async def _carry_out(self, plan: Plan, sequence: Sequence, blobs: list[Blob]) -> None:
        if self._engine.layout.checkpointed and plan.resume and not plan.checkpoint:
            return  # the sequence is live
        started = time.perf_counter()
        donor = sequence.id if plan.donor is None else plan.donor
        await self._engine.run(self._engine.worker.fork, donor, sequence.id, plan.kept)
        files = [blob.file for blob in blobs]
        while files:
            try:
                await self._engine.run(self._engine.worker.restore, sequence.id, files, plan.resume)
                break
            except Unusable as failure:
                files = files[[file.key for file in files].index(failure.key) :]
                # A refused chunk leaves the sequence as it was, so the restore can go on.
                refused_chunk = not failure.damaged and files[0].kind is Kind.CHUNK
                if not (refused_chunk and await self.drop_idle()):
                    raise
        self._counts.restore_seconds += time.perf_counter() - started

    def _account(self, task: Task, sequence: Sequence, plan: Plan) -> None:
        job, stored = task.job, self._store.index.match(task.job.chain).length
        task.sequence, task.next_chunk = sequence, chunk_start(stored) // CHUNK_TOKENS
        sequence.tokens, sequence.length = task.tokens, plan.resume
        sequence.stored = min(stored, plan.resume)
        sequence.valued = task.goal if job.claim else sequence.stored
        resumed = min(plan.resume, len(job.chain))
        job.usage.reused_tokens += max(resumed - job.position, 0)
        job.position = resumed
        if job.usage.miss is None or job.met_damage:
            vocabulary = self._engine.vocabulary
            job.usage.miss = explain(job, plan, self._store, vocabulary) or job.usage.miss
        self._counts.restored_tokens += plan.resume - plan.kept
