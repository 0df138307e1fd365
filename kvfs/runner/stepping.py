"""The two kinds of engine step. They run on the engine's thread."""

import time
from collections.abc import Callable, Sequence

from kvfs.engine.engine import Engine
from kvfs.engine.messages import TILE, Drawn, Resumption, Span
from kvfs.errors import KvfsError
from kvfs.runner.job import RunnerCounts
from kvfs.runner.task import Task

# Waking the event loop for every token would slow a fast model, so they go out this often.
_BURST_SECONDS = 0.04


class Stepper:
    def __init__(self, engine: Engine, counts: RunnerCounts) -> None:
        self._engine = engine
        self._counts = counts

    def prefill(self, task: Task, most: int) -> None:
        """Read up to `most` tokens of one prompt.

        Prompts never share a batch. Its shape changes the logits slightly, and a request's
        answer should not depend on what else happened to be running.
        """
        job, sequence = task.job, task.sequence
        count = min(task.stretch, most)
        if 0 < task.stretch - count < TILE < count:
            count -= TILE  # leave the next step enough to fill a tile
        start, end = sequence.length, sequence.length + count
        resumes = task.generation.resumption if task.generation and count == task.unread else None
        span = Span(sequence.id, start, sequence.tokens[start:end], resumes is not None)
        drawn = self._decode([task], [span], resumes)
        sequence.length = end
        job.position = min(end, len(job.chain))
        job.usage.computed_tokens += count
        self._counts.computed_tokens += count
        if resumes:
            self._advance(task, drawn[0])

    def generate(self, tasks: Sequence[Task], interrupted: Callable[[], bool]) -> None:
        """Generate for several tasks at once, until one ends or a short while has passed."""
        deadline = time.perf_counter() + _BURST_SECONDS
        while True:
            spans = [Span(t.sequence.id, t.sequence.length, _latest(t), True) for t in tasks]
            for task, drawn in zip(tasks, self._decode(tasks, spans), strict=True):
                task.sequence.length += 1
                self._advance(task, drawn)
            if any(t.finished for t in tasks) or interrupted() or time.perf_counter() > deadline:
                return

    def _decode(
        self, tasks: Sequence[Task], spans: list[Span], resumes: Resumption | None = None
    ) -> list[Drawn | KvfsError]:
        started = time.perf_counter()
        drawn = self._engine.worker.decode(spans, resumes)
        seconds = time.perf_counter() - started
        for task in tasks:
            task.job.usage.decode_seconds += seconds
        self._counts.decode_seconds += seconds
        self._counts.engine_steps += 1
        return drawn

    def _advance(self, task: Task, drawn: Drawn | KvfsError) -> None:
        assert task.job.request.generation is not None
        task.job.request.generation.advance(drawn)
        task.job.usage.generated_tokens += 1
        self._counts.generated_tokens += 1


def _latest(task: Task) -> list[int]:
    assert task.job.request.generation is not None
    return task.job.request.generation.tokens[-1:]
