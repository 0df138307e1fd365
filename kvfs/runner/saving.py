"""Storing a task's state as it is computed. Writes overlap with the next decode."""

import trio

from kvfs.bell import Bell
from kvfs.engine.child import Died
from kvfs.engine.engine import Capture, Engine
from kvfs.engine.settings import Mode
from kvfs.errors import OverQuota
from kvfs.runner.checkpoints import NEAR, Placement, branch_point, place, through_opening
from kvfs.runner.job import Job
from kvfs.runner.task import Task
from kvfs.sizes import MIB
from kvfs.store.blob import MAX_HEAD_BYTES
from kvfs.store.keys import CHUNK_TOKENS, Kind, Label
from kvfs.store.store import Store

_BUFFERED_BYTES = 24 * MIB


class Saver:
    def __init__(self, engine: Engine, store: Store, nursery: trio.Nursery) -> None:
        self._engine = engine
        self._store = store
        self._nursery = nursery
        self._writes = 0
        self._buffered = 0
        self._written = Bell()

    def placement(self, job: Job, resume: int, partings: set[int]) -> Placement | None:
        """Decide a job's checkpoints, and have its claim hold them."""
        if not (self._engine.layout.checkpointed and job.stores):
            return None
        assert job.claim is not None
        claim, chain = job.claim, job.chain
        stored = self._store.index.checkpoints(chain)
        positions = {blob.key: position for position, blob in stored.items()}
        for parting in sorted(partings):
            point = branch_point(parting, {*stored, job.request.final, *job.request.marks})
            if point > 0:
                positions[key := chain.checkpoint(point).key] = point
                claim.add_branch(key)
        anchors = [positions[key] for key in (*claim.opening, *claim.branches) if key in positions]
        laddered = self._engine.layout.mode is not Mode.WHOLE  # there each rung is a whole copy
        if laddered:
            anchors[:0] = through_opening(job.request.opening, stored, resume)
        placement = place(
            stored,
            resume,
            len(chain),
            job.request.final,
            [*job.request.marks, *anchors],
            laddered=laddered,
        )
        # The others must not crowd out what the prefix needs: if it is pinned, they would stay.
        room, size = self._store.room_beside(job.required), self._engine.layout.checkpoint_size
        for position in sorted({*placement.write} - {job.request.final}, reverse=True):
            room -= size(position) + MAX_HEAD_BYTES
            if room < 0:
                placement.write.remove(position)
                placement.keep.remove(position)
        claim.expect(chain, placement.keep)
        return placement

    def schedule(self, task: Task, known: int = 0) -> None:
        """Set where a seated task stops for checkpoints. Stored text ran alike up to `known`."""
        resume = task.sequence.length
        # Text that only goes on from where other text ended is no branch.
        if known and (known - resume > NEAR or self._parts_at(task.job, known)):
            task.partings.add(known)
        task.placement = self.placement(task.job, resume, task.partings)
        task.stops = (
            [at for at in task.placement.write if at <= task.goal] if task.placement else []
        )

    def wind_down(self, task: Task) -> None:
        """Move a cancelled task's goal to the nearest point from which it could resume."""
        task.winding_down = True
        job, length = task.job, task.sequence.length
        task.goal = min(length, task.goal)
        if task.placement and job.stores and task.unread and job.usage.computed_tokens:
            assert job.claim is not None
            border = length + -length % CHUNK_TOKENS
            if border <= min(len(task.sequence.tokens), len(job.chain)):
                task.goal = border
                job.claim.expect(job.chain, [border])
                task.stops = sorted({border, *task.stops})
        task.stops = [at for at in task.stops if at <= task.goal]
        task.sequence.tokens = task.sequence.tokens[: task.goal]

    async def save(self, task: Task) -> None:
        """Capture the chunks and the checkpoint that the task's sequence has reached."""
        job, chain, sequence = task.job, task.job.chain, task.sequence
        # After a generation the text goes on, and its short last chunk would be written twice.
        count = len(chain) // CHUNK_TOKENS if job.generation else len(chain.chunks)
        while task.next_chunk < count and chain.chunks[task.next_chunk].end <= sequence.length:
            await self._capture(task, chain.chunks[task.next_chunk])
            task.next_chunk += 1
        if task.stops and task.stops[0] == sequence.length:
            await self._capture(task, chain.checkpoint(task.stops.pop(0)))

    async def drain(self, task: Task | None = None) -> None:
        await self._written.until(lambda: not (task.writes if task else self._writes))

    def _parts_at(self, job: Job, known: int) -> bool:
        chunks = self._store.index.match(job.chain).chunks
        return bool(chunks) and known < min(chunks[-1].label.end, len(job.chain))

    async def _capture(self, task: Task, label: Label) -> None:
        await self._written.until(lambda: self._buffered < _BUFFERED_BYTES)
        if not task.job.stores or label.key in self._store.index:
            return
        capture = await self._engine.run(self._engine.capture, task.sequence.id, label)
        self._writes += 1
        task.writes += 1
        self._buffered += capture.size
        self._nursery.start_soon(self._write, task, label, capture)

    async def _write(self, task: Task, label: Label, capture: Capture) -> None:
        job = task.job
        try:
            await self._store.put(job.chain.fingerprint, label, capture.size, capture.write)
        except Died:
            task.lost_state = True
        except (OverQuota, OSError) as error:
            # A prefix is whole without the checkpoints before its last.
            if label.kind is Kind.CHUNK or label.end == job.request.final:
                job.storage_error = error
        else:
            if label.kind is Kind.CHUNK:
                task.sequence.stored = max(task.sequence.stored, label.end)
        finally:
            if capture.is_held:
                await trio.to_thread.run_sync(capture.drop)
            self._writes -= 1
            task.writes -= 1
            self._buffered -= capture.size
            self._written.ring()
