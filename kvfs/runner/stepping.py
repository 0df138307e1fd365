"""The two kinds of engine step. They run on the engine's thread."""

from collections.abc import Sequence

from kvfs.engine.engine import Engine
from kvfs.engine.messages import TILE, Decoded, Drawn, Drew, Span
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
        last = generation and count == task.unread
        resumes = generation.resumption(sequence.tokens) if generation and last else None
        span = Span(sequence.id, start, sequence.tokens[start:end], int(resumes is not None))
        decoded = self._engine.worker.decode(span, resumes)
        self._count([task], decoded)
        sequence.length = end
        job.position = min(end, len(job.chain))
        job.usage.computed_tokens += count
        self._counts.computed_tokens += count
        if resumes:
            self._advance(task, decoded.drew[0])

    def generate(self, tasks: Sequence[Task]) -> None:
        """Generate for several tasks at once, until one ends or a short while has passed."""
        watched = any(task.job.generation and task.job.generation.is_watched for task in tasks)
        decoded = self._engine.worker.generate([task.sequence.id for task in tasks], watched)
        self._count(tasks, decoded)
        for task, drew in zip(tasks, decoded.drew, strict=True):
            task.sequence.length += len(drew.tokens)
            self._advance(task, drew)

    def _count(self, tasks: Sequence[Task], decoded: Decoded) -> None:
        for task in tasks:
            task.job.usage.decode_seconds += decoded.seconds
        self._counts.decode_seconds += decoded.seconds
        self._counts.engine_steps += decoded.steps

    def _advance(self, task: Task, drew: Drew) -> None:
        generation, taken = task.job.generation, 0
        assert generation is not None
        for drawn in drew.tokens:
            if generation.finish_reason is None:
                generation.advance(drawn)
                taken += 1
            elif isinstance(drawn, Drawn):
                task.surplus.append(drawn.token)
        for counts in task.job.usage, self._counts:
            counts.generated_tokens += taken
            counts.drafted_tokens += drew.drafted
            counts.accepted_tokens += drew.accepted
