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

    def prefill(self, tasks: Sequence[Task], most: int) -> None:
        """Read up to `most` tokens of each prompt."""
        spans, resumes = [], {}
        for task in tasks:
            sequence, count = task.sequence, min(task.stretch, most)
            if 0 < task.stretch - count < TILE < count:
                count -= TILE  # leave the next step enough to fill a tile
            generation = task.due_generation  # once, since a cancel on the event loop changes it
            if generation and count == task.unread:
                resumes[task] = generation.resumption(sequence.tokens)
            tokens = sequence.tokens[sequence.length : sequence.length + count]
            spans.append(Span(sequence.id, sequence.length, tokens, int(task in resumes)))
        decoded = self._engine.worker.decode(spans, [*resumes.values()])
        self._count(tasks, decoded)
        for task, span in zip(tasks, spans, strict=True):
            task.sequence.length += len(span.tokens)
            task.job.position = min(task.sequence.length, len(task.job.chain))
            task.job.usage.computed_tokens += len(span.tokens)
            self._counts.computed_tokens += len(span.tokens)
        for task, drew in zip(resumes, decoded.drew, strict=True):
            self._advance(task, drew)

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
        if drew.scores:
            generation.choose(drew.scores)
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
