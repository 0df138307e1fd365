"""How likely the model finds each of some labels as its answer."""

from collections.abc import Sequence

import numpy as np

from kvfs.engine.messages import TILE, Drew, Span
from kvfs.engine.native.context import Context, Logits
from kvfs.engine.native.sampler import logprobs


class Scorer:
    """A label that begins another is also scored for not going on so, or it would always win."""

    def __init__(
        self, context: Context, span: Span, labels: Sequence[Sequence[int]], logits: Logits
    ) -> None:
        """`span` has ended the prompt, and `logits` follow it."""
        self._context, self._sequence = context, span.sequence
        self._depth, self._labels = span.start + len(span.tokens), [*map(tuple, labels)]
        self._scores = logprobs(logits)[[label[0] for label in labels]].tolist()
        self._sequels: dict[tuple[int, ...], set[int]] = {label: set() for label in self._labels}
        for label in self._labels:
            for end in range(1, len(label)):
                self._sequels.get(label[:end], set()).add(label[end])
        self._left = [n for n, one in enumerate(self._labels) if one[1:] or self._sequels[one]]

    @property
    def has_ended(self) -> bool:
        return not self._left

    def step(self) -> None:
        """Score one more label. It leaves the sequence as it was, even without room."""
        label = self._labels[number := self._left[-1]]
        sequels = [*self._sequels[label]]
        tokens = [*label] if sequels else [*label[:-1]]
        assert len(tokens) < TILE
        with self._context.trying(self._sequence, self._depth):
            span = Span(self._sequence, self._depth, tokens, len(tokens))
            rows = [*map(logprobs, self._context.decode([span]))]
        self._scores[number] += sum(float(row[t]) for row, t in zip(rows, label[1:], strict=False))
        if sequels:
            self._scores[number] += float(np.logaddexp.reduce(np.delete(rows[-1], sequels)))
        self._left.pop()

    def report(self) -> Drew:
        return Drew([], scores=self._scores if self.has_ended else None)
