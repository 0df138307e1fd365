"""Decides what the engine does next. One loop, so nothing else changes the context."""

import time
from collections import deque

import trio

from kvfs.bell import Bell
from kvfs.engine.engine import Engine
from kvfs.engine.messages import NoRoom
from kvfs.engine.settings import BATCH_TOKENS
from kvfs.errors import BadBlob, Failed
from kvfs.runner.checkpoints import NEAR
from kvfs.runner.job import Job, RunnerCounts
from kvfs.runner.recovery import Recovery
from kvfs.runner.saving import Saver
from kvfs.runner.seating import Seating
from kvfs.runner.stepping import Stepper
from kvfs.runner.task import Task
from kvfs.store.store import Store
from kvfs.tokens import shared_length

_SHARED_STEP_TOKENS = 128  # a prefill's step while others are running
_MOST_SKIPPED_STEPS = 256
# A patient task with more to compute than this waits for the engine to be idle, but not forever.
_TRIVIAL_TOKENS = 32
_PATIENCE_SECONDS = 5


class Scheduler:
    def __init__(self, engine: Engine, store: Store, saver: Saver, counts: RunnerCounts) -> None:
        self.waiting: deque[Task] = deque()
        self.running: list[Task] = []
        self.seating = Seating(engine, store, counts)
        self._engine = engine
        self._saver = saver
        self._counts = counts
        self._stepper = Stepper(engine, counts)
        self._recovery = Recovery(engine, store, self.seating)
        self._changed = Bell()
        self._arrived = False
        self._crowded = False  # cells ran out, so nobody is seated until a task ends
        self._generation_credit = 0.0
        self._seating: Task | None = None

    def at_hand(self, job: Job) -> int:
        """How many of a job's tokens need no computing."""
        return self.seating.plan(Task(job, len(job.chain)))[0].resume

    async def perform(self, task: Task) -> None:
        task.last_step = self._counts.engine_steps
        self.waiting.append(task)
        self._arrived = True
        if self.running:
            self._engine.nudge()
        self._changed.ring()
        await task.done.wait()
        await self._saver.drain(task)
        if task.error is not None:
            raise task.error

    async def run_forever(self) -> None:
        """From the engine's start, until it is cancelled with no task in hand."""
        self.seating.forget_all()
        self._recovery.has_engine = True
        try:
            while True:
                await self._until_needed()
                await self._advance()
        finally:
            self.seating.forget_all()

    async def _advance(self) -> None:
        try:
            if not (self.running or self._engine.is_alive):
                await self._recover(None)
            await self._admit()
            self._seating = None
            await self._save_and_retire()
            if self.running and not (self._arrived and self._has_seat()):
                await self._step(self._next())
                await self._save_and_retire()
        except Exception as error:
            await self._recover(error)

    async def _until_needed(self) -> None:
        """Until there is work, or an idle engine dies. One that failed to start waits for work."""
        if self.waiting or self.running:
            return

        async def watch(scope: trio.CancelScope) -> None:
            await self._engine.until_dead()
            scope.cancel()

        async with trio.open_nursery() as nursery:
            if self._recovery.has_engine:
                nursery.start_soon(watch, nursery.cancel_scope)
            await self._changed.until(lambda: self.waiting)
            nursery.cancel_scope.cancel()

    # Admission

    def _has_seat(self) -> bool:
        """Suspects stand first in the queue, and each runs alone."""
        if not self.running:
            return True
        alone = self.running[0].suspect or bool(self.waiting and self.waiting[0].suspect)
        seats = min(self._engine.settings.parallel, self._engine.sequences)
        return len(self.running) < seats and not (self._crowded or alone)

    async def _admit(self) -> None:
        self._arrived = False
        ahead: list[Task] = []
        for task in list(self.waiting):
            if task.job.halted:
                self.waiting.remove(task)
                self._end(task)
            elif self._has_seat() and not self._gives_way(task):
                if not (task.follows and _is_computing(*task.follows)):
                    await self._saver.drain()  # so that the plan sees all that has been computed
                    task.follows = self._leader(task, self.running + ahead)
                if task.follows:
                    ahead.append(task)
                else:
                    await self._seat(task)

    def _gives_way(self, task: Task) -> bool:
        """Whether a patient task still lets all others go first."""
        if not task.job.request.patient or trio.current_time() > task.arrived + _PATIENCE_SECONDS:
            return False
        if not self.running and all(other.job.request.patient for other in self.waiting):
            return False
        return task.goal - self.seating.plan(task)[0].resume > _TRIVIAL_TOKENS

    def _leader(self, task: Task, others: list[Task]) -> tuple[Task, int] | None:
        """Another that is about to compute the same tokens, and how many they share."""
        at_hand = None
        for other in others:
            shared = shared_length(task.job.chain.tokens, other.job.chain.tokens[: other.goal])
            if not _is_computing(other, shared):
                continue
            at_hand = self.seating.plan(task)[0].resume if at_hand is None else at_hand
            if shared > at_hand + NEAR:
                if shared not in other.partings:
                    other.partings.add(shared)
                    if other in self.running:
                        self._saver.schedule(other)
                return other, shared
        return None

    async def _seat(self, task: Task) -> None:
        self._seating = task
        try:
            plan = await self.seating.seat(task)
        except NoRoom:
            self._crowded = True
            return
        except (BadBlob, OSError) as error:
            self.waiting.remove(task)
            self._end(task, error)
            return
        self.waiting.remove(task)
        self.running.append(task)
        self._saver.schedule(task, plan.known)
        self._crowded = False

    # Steps

    def _next(self) -> list[Task]:
        """Prompts to read, or all the tasks that generate.

        A prompt that can be finished in one step goes first. Longer ones take turns, and
        generation gets as much time as they do.
        """
        overdue = self._counts.engine_steps - _MOST_SKIPPED_STEPS
        wanted = [task for task in self.running if task.last_step < overdue or self._presses(task)]
        reading = [task for task in wanted or self.running if task.unread]
        generating = [task for task in wanted or self.running if not task.unread]
        if not reading:
            return generating
        urgent = [t for t in reading if t.unread <= _SHARED_STEP_TOKENS or t.last_step < overdue]
        if generating and not urgent and self._generation_credit > 0:
            return generating
        first = min(urgent or reading, key=lambda task: (task.served, task.last_step))
        return self._with_companions(first, reading)

    def _with_companions(self, first: Task, reading: list[Task]) -> list[Task]:
        """Short questions about one text share a step, which then reads that text's state once."""
        tasks, room, length = [first], BATCH_TOKENS - first.unread, first.sequence.length
        if self._engine.layout.checkpointed or first.unread > _SHARED_STEP_TOKENS:
            return tasks
        for task in reading:
            if task is not first and task.unread <= min(_SHARED_STEP_TOKENS, room):
                shared = shared_length(task.sequence.tokens, first.sequence.tokens)
                if max(task.sequence.length, length) - shared <= _SHARED_STEP_TOKENS:
                    tasks.append(task)
                    room -= task.unread
        return tasks

    def _presses(self, task: Task) -> bool:
        """A patient task may be for a conversation that is over, as after an agent's summary."""
        if not task.job.request.patient or task.unread <= _TRIVIAL_TOKENS:
            return True
        return any(other.follows and other.follows[0] is task for other in self.waiting)

    async def _step(self, tasks: list[Task]) -> None:
        for task in tasks:
            if not task.served:
                task.job.usage.waited_steps += self._counts.engine_steps - task.last_step
            task.served, task.last_step = True, self._counts.engine_steps
        started = time.perf_counter()
        try:
            if tasks[0].unread:
                most = BATCH_TOKENS if len(self.running) == 1 else _SHARED_STEP_TOKENS
                await self._engine.run(self._stepper.prefill, tasks, most)
                self._generation_credit = time.perf_counter() - started
            else:
                await self._engine.run(self._stepper.generate, tasks)
                self._generation_credit -= time.perf_counter() - started
        except NoRoom:
            await self._free_cells()
        for task in tasks:
            task.job.progressed.ring()

    async def _free_cells(self) -> None:
        """Drop an idle sequence, or else send the youngest task back to wait."""
        if await self.seating.drop_idle():
            return
        if len(self.running) == 1:
            raise Failed("the context has no room, though nothing else is in it")
        await self._saver.drain()
        youngest = self.running.pop()
        self.waiting.appendleft(youngest)
        self._crowded = True
        await self.seating.vacate(youngest.sequence)

    # Endings

    async def _save_and_retire(self) -> None:
        for task in list(self.running):
            if task.job.halted and not task.winding_down:
                self._saver.wind_down(task)
            await self._saver.save(task)
            if task.finished:
                generation = task.due_generation
                error = generation.error if generation else await self._write_state_file(task)
                task.sequence.rest(task.tokens)
                self.running.remove(task)
                self._crowded = False
                self._end(task, error)

    async def _write_state_file(self, task: Task) -> OSError | None:
        job, save = task.job, self._engine.worker.save_file
        if job.request.state_file and task.goal == len(job.chain):
            try:
                await self._engine.run(
                    save, task.sequence.id, job.chain.tokens, job.request.state_file
                )
            except OSError as error:
                return error
        return None

    def _end(self, task: Task, error: Exception | None = None) -> None:
        task.error = error
        task.done.set()

    async def _recover(self, error: Exception | None) -> None:
        """After a fault nothing in the context is trusted. The tasks in hand resume singly."""
        await self._saver.drain()
        seating, self._seating = self._seating, None
        in_hand = [*self.running, *(task for task in self.waiting if task is seating)]
        self.waiting = deque([*in_hand, *(t for t in self.waiting if t not in in_hand)])
        self.running.clear()
        self._crowded = False
        for task in self.waiting:
            task.follows = None
        for task, cause in await self._recovery.recover(error, in_hand, self.waiting):
            self.waiting.remove(task)
            self._end(task, cause)


def _is_computing(task: Task, length: int) -> bool:
    """Whether a task is yet to compute and store its first tokens."""
    job = task.job
    return not (task.done.is_set() or job.halted) and job.stores and job.position < length
