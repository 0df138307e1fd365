"""Labelling a batch, and what the command adds to an ask."""

import json
import random
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

from benchmark.common import Row, timed
from benchmark.peers import Tuned
from benchmark.replays import HISTORY, git
from harness import BIN, turn

ITEMS, PREFIX_TOKENS = 300, 2000
LABELS = "bug", "feature", "question"
_PARALLEL = 1, 2, 4  # more are slower
_ROUNDS = 5


def labels(bench):
    """The items are short lines of this repository's own docs and comments."""
    lines = {line.strip("+-# ") for line in git("log", "-p", HISTORY, "--", "*.md").splitlines()}
    items = random.Random(bench.seeds[0]).sample(
        sorted(n for n in lines if 30 < len(n) < 80), ITEMS
    )
    with closing(bench.cold("smollm2", 256)) as cold, ExitStack() as stack:
        manual = cold.text(cold.tokenize(git("show", f"{HISTORY}:docs/tree.md"))[:PREFIX_TOKENS])
        system = f"{manual}\nLabel each line as one of: {', '.join(LABELS)}."
        m = stack.enter_context(bench.mount("smollm2"))
        m.write("a", system, "system")
        m.write("a", json.dumps({"choices": LABELS}), "options.json")
        ways = {"kvfs": (16, lambda item: m.ask("a", item, f"{items.index(item)}."))}
        grammar = "root ::= " + " | ".join(map(json.dumps, LABELS))
        for slots in _PARALLEL:
            peer = stack.enter_context(Tuned(bench, "smollm2", 40960, ["-np", slots, "-kvu"]))

            def label(item, url=f"{peer.url}/v1/chat/completions"):
                messages = [turn("system", system), turn("user", item)]
                return bench.stream(url, messages=messages, grammar=grammar)[1]

            ways[f"llama-server --parallel {slots}"] = slots, label

        def batch(width, label, some):
            with ThreadPoolExecutor(width) as pool:
                assert set(pool.map(label, some)) <= set(LABELS)

        for width, label in ways.values():  # so that each slot has the prefix
            label(items[0])
            batch(width, label, items[:width])
        seconds = dict.fromkeys(ways, 0)
        for part in range(_ROUNDS):
            for name, way in ways.items():
                seconds[name] += timed(batch, *way, items[part::_ROUNDS])
    ours, best = seconds.pop("kvfs"), min(seconds, key=seconds.get)
    for name, theirs in seconds.items():
        target = 1 if name == best else None
        yield Row(f"Labelling {ITEMS} short items", ours, theirs, "s", name, "lead", target)


def command(bench):
    with bench.mount("smollm2") as m:
        m.write("a", "Be brief.", "system")
        m.write("a", '{"choices": ["yes", "no"]}', "options.json")
        quiet = {"cwd": m.path, "env": m.env, "check": True, "stdin": subprocess.DEVNULL}

        def running(*words):
            return lambda: 1000 * timed(lambda: subprocess.run(words, capture_output=True, **quiet))

        by_hand = running("sh", "-c", "printf Ready? > a/ask; cat a/answer")
        times = bench.medians(running(BIN / "kvfs", "ask", "a", "Ready?"), by_hand, repeats=21)
    yield Row("`kvfs ask`", *times, "ms", "writing the ask by hand", "limit", 150)
