"""Decides what the engine does next. One loop, so nothing else changes the context."""

import logging
import time
from collections import deque

from kvfs.bell import Bell
from kvfs.engine.context import NoRoom
from kvfs.engine.engine import Engine
from kvfs.engine.settings import BATCH_TOKENS
from kvfs.errors import BadBlob, Failed
from kvfs.runner.checkpoints import NEAR
from kvfs.runner.job import RunnerCounts
from kvfs.runner.saving import Saver
from kvfs.runner.seating import Seating
from kvfs.runner.stepping import Stepper
from kvfs.runner.task import Task
from kvfs.store.store import Store
from kvfs.tokens import shared_length

_SHARED_STEP_TOKENS = 128  # a prefill's step while others are running
_MOST_SKIPPED_STEPS = 256


class Scheduler:
    def __init__(self, engine: Engine, store: Store, saver: Saver, counts: RunnerCounts) -> None:
        self.waiting: deque[Task] = deque()
        self.running: list[Task] = []
        self.seating = Seating(engine, store, counts)
        self._engine = engine
        self._store = store
        self._saver = saver
        self._counts = counts
        self._stepper = Stepper(engine.context, counts)
        self._seats = min(engine.model.settings.parallel, engine.context.sequences)
        self._changed = Bell()
        self._arrived = False
        self._crowded = False  # cells ran out, so nobody is seated until a task ends
        self._generation_credit = 0.0
        self._in_hand: list[Task] = []  # the tasks to blame if something fails now

    async def perform(self, task: Task) -> None:
        task.last_step = self._counts.engine_steps
        self.waiting.append(task)
        self._arrived = True
        self._changed.ring()
        await task.done.wait()
        await self._saver.drain(task)
        if task.error is not None:
            raise task.error

    async def until_idle(self) -> None:
        await self._changed.until(lambda: not (self.waiting or self.running))

    async def run_forever(self) -> None:
        while True:
            await self._changed.until(lambda: self.waiting or self.running)
            try:
                await self._admit()
                await self._save_and_retire()
                if self.running and not (self._arrived and self._has_seat()):
                    await self._step(self._next())
                    await self._save_and_retire()
            except Exception as error:
                await self._recover(error)

    # Admission

    def _has_seat(self) -> bool:
        return not self.running or (len(self.running) < self._seats and not self._crowded)

    async def _admit(self) -> None:
        self._arrived = False
        ahead: list[Task] = []
        for task in list(self.waiting):
            if task.job.halted:
                self.waiting.remove(task)
                self._end(task)
            elif self._has_seat():
                self._in_hand = [task]
                await self._saver.drain()  # so that the plan sees all that has been computed
                if self._follows(task, self.running + ahead):
                    ahead.append(task)
                else:
                    await self._seat(task)

    def _follows(self, task: Task, others: list[Task]) -> bool:
        """Whether a task should wait for another that is about to compute the same tokens."""
        waits = False
        for other in others:
            if other.job.halted or not other.job.stores or other.job.position >= other.goal:
                continue
            shared = shared_length(task.job.chain.tokens, other.job.chain.tokens[: other.goal])
            if shared <= other.job.position or shared <= self.seating.plan(task)[0].resume + NEAR:
                continue
            waits = True
            if shared not in other.partings:
                other.partings.add(shared)
                if other in self.running:
                    self._saver.schedule(other)
        return waits

    async def _seat(self, task: Task) -> None:
        try:
            plan = await self.seating.seat(task)
        except NoRoom:
            self._crowded = True
            return
        except BadBlob as error:
            self.waiting.remove(task)
            self._end(task, error)
            return
        self.waiting.remove(task)
        self.running.append(task)
        self._saver.schedule(task, plan.known)
        self._crowded = False

    # Steps

    def _next(self) -> list[Task]:
        """One prompt to read, or all the tasks that generate.

        A prompt that can be finished in one step goes first. Longer ones take turns, and
        generation gets as much time as they do.
        """
        reading = [task for task in self.running if task.unread]
        generating = [task for task in self.running if not task.unread]
        if not reading:
            return generating
        overdue = self._counts.engine_steps - _MOST_SKIPPED_STEPS
        urgent = [t for t in reading if t.unread <= _SHARED_STEP_TOKENS or t.last_step < overdue]
        if generating and not urgent and self._generation_credit > 0:
            return generating
        return [min(urgent or reading, key=lambda task: (task.served, task.last_step))]

    async def _step(self, tasks: list[Task]) -> None:
        self._in_hand = tasks
        for task in tasks:
            if not task.served:
                task.job.report.waited_steps += self._counts.engine_steps - task.last_step
            task.served, task.last_step = True, self._counts.engine_steps
        started = time.perf_counter()
        try:
            if tasks[0].unread:
                most = BATCH_TOKENS if len(self.running) == 1 else _SHARED_STEP_TOKENS
                await self._engine.run(self._stepper.prefill, tasks[0], most)
                self._generation_credit = time.perf_counter() - started
            else:
                await self._engine.run(self._stepper.generate, tasks, lambda: self._arrived)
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
            self._in_hand = [task]
            if task.job.halted and not task.winding_down:
                self._saver.wind_down(task)
            await self._saver.save(task)
            if task.finished:
                error = (
                    task.generation.error if task.generation else await self._write_state_file(task)
                )
                task.sequence.rest(task.tokens)
                self.running.remove(task)
                self._crowded = False
                self._end(task, error)

    async def _write_state_file(self, task: Task) -> OSError | None:
        job, save = task.job, self._engine.context.save_file
        if job.state_file and task.goal == len(job.chain):
            try:
                await self._engine.run(save, task.sequence.id, job.chain.tokens, job.state_file)
            except OSError as error:
                return error
        return None

    def _end(self, task: Task, error: Exception | None = None) -> None:
        task.error = error
        task.done.set()
        self._changed.ring()

    async def _recover(self, error: Exception) -> None:
        """After a fault nothing in the context is trusted, nor the state that led to it."""
        logging.error("the engine failed, and its context is cleared", exc_info=error)
        await self._saver.drain()
        self.waiting.extendleft(reversed(self.running))
        self.running.clear()
        await self.seating.clear()
        for task in self._in_hand:
            task.faults += 1
            for blob in self.seating.plan(task)[1] if isinstance(error, Failed) else ():
                self._store.discard_damaged(blob)
                task.job.met_damage = True
            if task.faults > 1 and task in self.waiting:
                self.waiting.remove(task)
                self._end(task, Failed(f"the engine failed twice: {error}"))
