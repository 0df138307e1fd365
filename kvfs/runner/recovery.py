"""Getting a working engine again after a fault, and deciding who is to blame for it.

A blob is blamed only if llama.cpp crashed while loading it, or if by itself it makes the logits no
numbers. A task is blamed only if the engine fails again while it runs alone.
"""

import logging
from collections.abc import Iterable

import trio

from kvfs.engine.child import Died
from kvfs.engine.engine import Engine
from kvfs.engine.messages import NotANumber
from kvfs.errors import Failed, KvfsError, describe
from kvfs.runner.seating import Seating
from kvfs.runner.task import Task
from kvfs.store.store import Store

_STARTS = 2  # since a new engine can be killed like any other


class Recovery:
    def __init__(self, engine: Engine, store: Store, seating: Seating) -> None:
        self.has_engine = True
        self._engine = engine
        self._store = store
        self._seating = seating

    async def recover(
        self, error: Exception | None, in_hand: list[Task], waiting: Iterable[Task]
    ) -> list[tuple[Task, Failed]]:
        """`error` is None if the engine died while idle. Returns the tasks that must fail."""
        if self.has_engine:
            cause = describe(error) if error else "it died"
            trace = None if isinstance(error, KvfsError) else error
            logging.error("the engine is started again: %s", cause, exc_info=trace)
        self._seating.forget_all()
        try:
            await self._restart()
        except (KvfsError, OSError) as failure:
            return [(task, Failed(describe(failure))) for task in waiting]
        if error is None or await self._convict_blobs(error, in_hand):
            return []
        guilty = [task for task in in_hand if task.suspect and len(in_hand) == 1]
        for task in in_hand:
            task.suspect = True
        return [(task, _verdict(task, error)) for task in guilty]

    async def _restart(self) -> None:
        self.has_engine = False
        for attempt in range(1, _STARTS + 1):
            try:
                with trio.CancelScope(shield=True):  # or its child could outlast the model's turn
                    await self._engine.start()
            except Died:
                if attempt == _STARTS:
                    raise
            else:
                self.has_engine = True
                return

    async def _convict_blobs(self, error: Exception, tasks: list[Task]) -> bool:
        store, engine, guilty = self._store, self._engine, []
        if isinstance(error, Died) and error.crashed and (blob := store.index.get(error.note)):
            store.lethal.add(blob.key)
            guilty = [blob]
        elif isinstance(error, NotANumber):
            for blob in {blob: None for task in tasks for blob in self._seating.plan(task)[1]}:
                try:
                    if await engine.run(engine.worker.is_poisoned, blob.file):
                        guilty.append(blob)
                except (Died, OSError):
                    break
        for task in tasks if guilty else ():
            task.job.met_damage |= not set(guilty).isdisjoint(self._seating.plan(task)[1])
        for blob in guilty:
            store.discard_damaged(blob)
        return bool(guilty)


def _verdict(task: Task, error: Exception) -> Failed:
    generation, cause = task.job.generation, describe(error)
    if isinstance(error, Died) and error.overran:
        return Failed("the grammar takes too long to follow: make it less ambiguous")
    if generation and generation.sampling.grammar:
        cause += ", perhaps on its grammar"
    return Failed(f"the engine failed twice on this request: {cause}")
