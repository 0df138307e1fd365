"""Finds out how a model's state can be saved.

Cutting state into chunks aborts the process on some kinds of memory, so it is tried in a child.
"""

import json
import resource
import signal
import subprocess
import sys
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from kvfs.engine.batch import Span
from kvfs.engine.context import Context, Logits, NoRoom
from kvfs.engine.model import Model
from kvfs.engine.settings import Layout, Mode, Settings
from kvfs.errors import CannotStart, Failed

# A unified cache changes these models' attention, which only long prompts would show.
_NEVER_UNIFIED = {"minimax-m3"}
_CRASHES = {-signal.SIGABRT, -signal.SIGSEGV, -signal.SIGBUS, -signal.SIGFPE, -signal.SIGILL}
_MISMATCH = 3
_SHORT, _LONG = 8, 24
_TOLERANCE = 0.02


def probe(settings: Settings) -> dict[str, Any]:
    """The fields of the model's `Layout`, as JSON."""
    small = json.dumps(asdict(replace(settings, ctx_size=1024, parallel=1)))
    for mode in Mode.CHECKPOINTS, Mode.WHOLE:
        command = [sys.executable, "-P", "-m", __name__, mode]
        child = subprocess.run(command, input=small, capture_output=True, text=True)
        if child.returncode == 0:
            return dict(json.loads(child.stdout.splitlines()[-1]))
        if child.returncode not in {*_CRASHES, _MISMATCH}:
            break  # not a verdict on the model: it did not load, or the child was killed
    cause = child.stderr.strip().splitlines() or [f"status {child.returncode}"]
    if child.returncode == 1:
        raise CannotStart(cause[-1])
    raise CannotStart(f"llama.cpp cannot run {settings.model} ({cause[-1]}): choose another model")


def _try(model: Model, mode: Mode) -> Layout | None:
    """Save a sequence in pieces, restore it and fork it, and compare with the original."""
    if mode is not Mode.WHOLE and model.architecture in _NEVER_UNIFIED:
        return None
    context = Context(model, mode)
    tokens = [(37 * i + 40) % model.vocabulary.size for i in range(_LONG + 1)]

    def next_logits(sequence: int) -> Logits:
        return context.decode([Span(sequence, _LONG, tokens[_LONG:], True)])[0].copy()

    blank = context.save_checkpoint(0)
    context.decode([Span(0, 0, tokens[:_SHORT], False)])
    early = context.save_checkpoint(0)
    context.decode([Span(0, _SHORT, tokens[_SHORT:_LONG], False)])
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


def _main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        layout = _try(Model(Settings(**json.load(sys.stdin))), Mode(sys.argv[1]))
    except CannotStart as error:
        sys.exit(str(error))
    except (NoRoom, Failed) as error:
        print(repr(error), file=sys.stderr)
        layout = None
    if layout is None:
        sys.exit(_MISMATCH)
    print(json.dumps(asdict(layout)))


if __name__ == "__main__":
    _main()
