"""Generating for several sequences, each with a draft where that pays.

A drafted token counts only if the sampler picks it, so the answer is the model's own.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import takewhile

from kvfs.engine.drafting import Drafter
from kvfs.engine.messages import Decoded, Drew, NoRoom, Resumption, Span
from kvfs.engine.native.context import Context, Logits
from kvfs.engine.native.model import Model
from kvfs.engine.native.sampler import Sampler
from kvfs.errors import KvfsError

# A round trip for every token would slow a fast model, so they go out this often.
_BURST_SECONDS = 0.04


class Writer:
    """One generation. Its last token has been drawn, but not yet decoded."""

    def __init__(self, model: Model, context: Context, sequence: int, resumes: Resumption) -> None:
        self.sequence, self.depth = sequence, len(resumes.history) - 1
        self.has_ended = False
        self.served = 0.0  # the seconds that it has had more than the others
        self.drew = Drew([])
        self._model, self._context = model, context
        self._sampler = Sampler(model, resumes.sampling)
        for token in resumes.tokens:
            self._sampler.accept(token)
        self._last, self._left = 0, resumes.limit - len(resumes.tokens)
        drafts = resumes.sampling.draft and context.most_back
        self._drafter = Drafter(resumes.history) if drafts else None

    def draft(self, sharers: int) -> list[int]:
        costs, most = self._context.costs, min(self._context.most_back, self._left - 1)
        if not (costs and self._drafter and (guess := self._drafter.guess(most))):
            return []
        tokens, chances = guess
        draft = tokens[: costs.draft_length(chances, self.depth, sharers)].tolist()
        within = [*takewhile(lambda token: not self._model.ends_turn(token), draft)]
        if len(within) < len(draft):
            del within[costs.draft_length(chances[: len(within)], self.depth, sharers) :]
        return within

    def span(self, draft: Sequence[int] = ()) -> Span:
        return Span(self.sequence, self.depth, [self._last, *draft], 1 + len(draft))

    def draw(self, rows: Sequence[Logits], draft: Sequence[int] = ()) -> None:
        """From the logits of a span, for as long as they follow tokens that were drawn."""
        accepted = 0
        while self._draw(rows[accepted]) and draft[accepted : accepted + 1] == [self._last]:
            accepted += 1
        self.depth += 1 + accepted
        if accepted < len(draft):
            self._context.take_back(self.sequence, self.depth)
        self.drew.drafted += len(draft)
        self.drew.accepted += accepted

    def report(self) -> Drew:
        drew, self.drew = self.drew, Drew([])
        return drew

    def _draw(self, logits: Logits) -> bool:
        """Returns whether the generation goes on."""
        try:
            drawn = self._sampler.sample(logits)
        except KvfsError as error:  # which ends this one alone
            self.drew.tokens.append(error)
            self.has_ended = True
            return False
        self.drew.tokens.append(drawn)
        self._last, self._left = drawn.token, self._left - 1
        if self._drafter:
            self._drafter.add(drawn.token)
        self.has_ended = not self._left or self._model.ends_turn(drawn.token)
        return not self.has_ended


def generate(context: Context, writers: Sequence[Writer], goes_on: Callable[[], bool]) -> Decoded:
    """Until one ends, or a short while has passed."""
    deadline, least = time.perf_counter() + _BURST_SECONDS, min(w.served for w in writers)
    for writer in writers:
        writer.served -= least
    seconds = [_step(context, writers)]
    with suppress(NoRoom):
        while (
            not any(w.has_ended for w in writers) and time.perf_counter() < deadline and goes_on()
        ):
            seconds.append(_step(context, writers))
    return Decoded([writer.report() for writer in writers], sum(seconds), len(seconds))


def _step(context: Context, writers: Sequence[Writer]) -> float:
    """For the one that has had least: its draft, or else a token for all who have none."""
    first = min(writers, key=lambda writer: writer.served)
    if draft := first.draft(len(writers)):
        with suppress(NoRoom):
            return _decode(context, [first], draft)
    plain = [w for w in writers if w is first or not w.draft(len(writers))]
    shares = context.costs is None or context.costs.is_worth_sharing(len(plain))
    return _decode(context, plain if shares else [first], [])


def _decode(context: Context, writers: Sequence[Writer], draft: list[int]) -> float:
    spans, started = [writer.span(draft) for writer in writers], time.perf_counter()
    rows = context.decode(spans)
    seconds = time.perf_counter() - started
    for number, writer in enumerate(writers):
        writer.served += seconds / len(writers)
        writer.draw(rows[number:], draft)
    return seconds
