"""The two kinds of engine step. They run on the engine's thread."""

from collections.abc import Sequence

from kvfs.engine.engine import Engine
from kvfs.engine.messages import TILE, Decoded, Drawn, Span
from kvfs.errors import KvfsError
from kvfs.runner.job import RunnerCounts
from kvfs.runner.task import Task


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
        generation = task.due_generation  # once, since a cancel on the event loop changes it
        resumes = generation.resumption if generation and count == task.unread else None
        span = Span(sequence.id, start, sequence.tokens[start:end], resumes is not None)
        decoded = self._engine.worker.decode([span], resumes)
        self._count([task], decoded)
        sequence.length = end
        job.position = min(end, len(job.chain))
        job.usage.computed_tokens += count
        self._counts.computed_tokens += count
        if resumes:
            self._advance(task, decoded.rounds[0][0])

    def generate(self, tasks: Sequence[Task]) -> None:
        """Generate for several tasks at once, until one ends or a short while has passed."""
        generations = [g for task in tasks if (g := task.job.generation)]
        spans = [
            Span(task.sequence.id, task.sequence.length, generation.tokens[-1:], True)
            for task, generation in zip(tasks, generations, strict=True)
        ]
        decoded = self._engine.worker.generate(spans, min(g.unchecked for g in generations))
        self._count(tasks, decoded)
        for row in decoded.rounds:
            for task, drawn in zip(tasks, row, strict=True):
                task.sequence.length += 1
                self._advance(task, drawn)

    def _count(self, tasks: Sequence[Task], decoded: Decoded) -> None:
        for task in tasks:
            task.job.usage.decode_seconds += decoded.seconds
        self._counts.decode_seconds += decoded.seconds
        self._counts.engine_steps += len(decoded.rounds)

    def _advance(self, task: Task, drawn: Drawn | KvfsError) -> None:
        assert task.job.generation is not None
        task.job.generation.advance(drawn)
        task.job.usage.generated_tokens += 1
        self._counts.generated_tokens += 1
