"""What a batch costs deep in a conversation, with each way of attention."""

from contextlib import closing
from functools import partial

from benchmark.common import Row, timed
from harness import model_path
from kvfs.engine.costs import SIZES
from kvfs.engine.messages import TILE, Span
from kvfs.engine.native.context import Context
from kvfs.engine.native.model import Model
from kvfs.engine.settings import BATCH_TOKENS, Mode, Settings

DEPTH = 4096


def steps(bench):
    for name in bench.models:
        model = Model(Settings(str(model_path(name)), threads=bench.threads, n_gpu_layers=0))
        tokens = [(7919 * n + 40) % model.vocabulary_size for n in range(DEPTH)]
        with closing(Context(model, Mode.CHUNKS, 2 * DEPTH, 1)) as context:
            for start in range(0, DEPTH, BATCH_TOKENS):
                context.decode([Span(0, start, tokens[start : start + BATCH_TOKENS], 0)])
            for size in SIZES:
                ways = (partial(_step, context, tokens[:size], fewest) for fewest in (1, TILE))
                times = bench.medians(*ways, repeats=3 * bench.repeats)
                what = f"A batch of {size} after {DEPTH:,} tokens, {name}"
                yield Row(what, *times, "ms", "flash attention alone", "lead", None)


def _step(context, tokens, fewest_for_products):
    context.attention.fewest_tokens = fewest_for_products
    seconds = timed(context.decode, [Span(0, DEPTH, tokens, len(tokens))])
    context.take_back(0, DEPTH)
    return 1000 * seconds
