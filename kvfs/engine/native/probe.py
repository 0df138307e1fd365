"""Finds out how a model's state can be saved. On some kinds of memory, trying aborts."""

import os
from contextlib import closing

import numpy as np

from kvfs.engine.messages import NoRoom, Span
from kvfs.engine.native.context import Context, Logits
from kvfs.engine.native.model import Model
from kvfs.engine.settings import Layout, Mode
from kvfs.errors import Failed

# A unified cache changes these models' attention, which only long prompts would show.
_NEVER_UNIFIED = {"minimax-m3"}
_CELLS = 1024
_SHORT, _LONG = 8, 24
_TOLERANCE = 0.02


def probe(model: Model, mode: Mode) -> Layout | None:
    """What llama.cpp prints meanwhile is no fault, and is dropped."""
    if mode is not Mode.WHOLE and model.architecture in _NEVER_UNIFIED:
        return None
    with open(os.dup(2), "wb") as errors, open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        try:
            with closing(Context(model, mode, _CELLS, 1)) as context:
                return _try(model, context, mode)
        except (NoRoom, Failed):
            return None
        finally:
            os.dup2(errors.fileno(), 2)


def _try(model: Model, context: Context, mode: Mode) -> Layout | None:
    """Save a sequence in pieces, restore it and fork it, and compare with the original."""
    tokens = [(37 * i + 40) % model.vocabulary_size for i in range(_LONG + 1)]

    def next_logits(sequence: int) -> Logits:
        return context.decode([Span(sequence, _LONG, tokens[_LONG:], 1)])[0].copy()

    blank = context.save_checkpoint(0)
    context.decode([Span(0, 0, tokens[:_SHORT], 0)])
    early = context.save_checkpoint(0)
    context.decode([Span(0, _SHORT, tokens[_SHORT:_LONG], 0)])
    late = context.save_checkpoint(0)
    if mode is not Mode.WHOLE and len(late) == len(blank):
        mode = context.mode = Mode.CHUNKS
    ranges = (0, _SHORT), (_SHORT, _LONG)
    chunks = [context.save_chunk(0, *span) for span in ranges]
    expected = next_logits(0)

    context.clear()
    for chunk, span in zip(chunks, ranges, strict=True):
        context.load_chunk(0, chunk, *span)
    for sequence in 0, 0, context.sequences - 1:  # restored, rolled back, forked
        context.fork(0, sequence, _LONG)
        if mode is not Mode.CHUNKS:
            context.load_checkpoint(sequence, late)
        if np.abs(next_logits(sequence) - expected).max() > _TOLERANCE:
            return None
    return Layout(
        mode,
        _line((_SHORT, len(chunks[0])), (_LONG - _SHORT, len(chunks[1]))),
        _line((_SHORT, len(early)), (_LONG, len(late))),
        model.window,
    )


def _line(a: tuple[int, int], b: tuple[int, int]) -> tuple[int, int]:
    """The fixed bytes and the bytes per token, through two measurements."""
    slope = (b[1] - a[1]) // (b[0] - a[0])
    return a[1] - slope * a[0], slope
