"""Generating with drafts. A grammar makes each server say a real reply, at its full cost."""

import json
import time
from contextlib import ExitStack, closing

import numpy as np

from benchmark.common import Row, timed
from benchmark.peers import Kvfs, Tuned
from benchmark.replays import HISTORY, call, git, replays
from harness import turn
from kvfs.engine.drafting import Drafter

_NGRAMS = {
    "no drafts": [],
    "spec-default": ["--spec-default"],
    "ngram-simple": ["--spec-type", "ngram-simple"],
    "ngram-map-k4v": ["--spec-type", "ngram-map-k4v"],
    "ngram-mod, 63 at once": [
        *("--spec-type", "ngram-mod", "--spec-ngram-mod-n-match", 16),
        *("--spec-ngram-mod-n-min", 63, "--spec-ngram-mod-n-max", 63),
    ],
    # It generates faster so, if each conversation has cells of its own, and prefills more slowly.
    **{
        f"spec-default, no flash, batches of {size}": [
            *("--spec-default", "-fa", "off", "-ub", size, "-np", "{conversations}")
        ]
        for size in (64, 512)
    },
}


def _forcing(cold, text):
    tokens = cold.tokenize(text, special=False)
    grammar = "root ::= " + " ".join(f"<[{token}]>" for token in tokens)
    return {"grammar": grammar, "max_tokens": len(tokens) + 1}


def _say(bench, server, messages, reply, **options):
    """The seconds until the server is idle again."""
    started = time.perf_counter()
    _, text, _ = bench.stream(f"{server.url}/v1/chat/completions", messages=messages, **options)
    assert text.strip() == reply.strip(), (text, reply)
    if isinstance(server, Kvfs):
        server.mount.settle()
    return time.perf_counter() - started


def whole(bench):
    for model in bench.models:
        with closing(bench.cold(model, 256)) as cold, ExitStack() as stack:
            work = replays(cold.tokenize, bench.seeds[0], bench.repeats)
            context = 8192 * len(work)
            ours, plain = (stack.enter_context(Kvfs(bench, model, context)) for _ in range(2))
            servers = {"kvfs": ours, "kvfs without drafts": plain}
            for name in bench.ngrams or _NGRAMS:
                flags = [str(word).format(conversations=len(work)) for word in _NGRAMS[name]]
                peer = Tuned(bench, model, context, flags)
                servers[f"llama-server, {name}"] = stack.enter_context(peer)
            seconds = dict.fromkeys(servers, 0)
            turns = [(n, one.messages) for one in work for n in range(2, len(one.messages), 2)]
            for number, messages in sorted(turns, key=lambda one: one[0]):
                forced = _forcing(cold, reply := messages[number]["content"])
                for name, server in servers.items():
                    options = forced | ({"draft": False} if server is plain else {})
                    seconds[name] += _say(bench, server, messages[:number], reply, **options)
            stats, mine = ours.mount.stats(), seconds.pop("kvfs")
        new, written, in_calls = (sum(column) for column in [*zip(*work, strict=True)][1:])
        print(f"  {len(turns)} turns, {new} new tokens, {written} written, {in_calls} in calls")
        print(" ", {k: round(v, 1) for k, v in stats.items() if k.endswith(("tokens", "seconds"))})
        best = min((name for name in seconds if "llama" in name), key=seconds.get)
        for name, theirs in seconds.items():
            target = 1.3 if name == best else None
            yield Row(f"Whole conversations, {model}", mine, theirs, "s", name, "lead", target)


def drafts(bench):
    for model in bench.models:
        with closing(bench.cold(model, 256)) as cold, Kvfs(bench, model, 8192) as ours:
            yield from _against_none(bench, cold, ours)
    yield from _drafter(bench)


def _against_none(bench, cold, ours):
    old = cold.text(cold.tokenize(git("show", f"{HISTORY}:kvfs/store/remote.py"))[:1500])
    middle = old.index("\n", len(old) // 2)
    new = f"{old[:middle]}\n        # A miss is no fault, so it is only counted.{old[middle:]}"
    reasons = git("log", "-14", "--format=%b", HISTORY).split()
    for what, asked, reply, target in (
        ("Rewriting a file of 1,500 tokens", old, call("write", path="remote.py", text=new), 3),
        ("Prose that repeats nothing", "Why?", " ".join(reasons), 0.98),
    ):
        m, messages, forced = ours.mount, [turn("user", asked)], _forcing(cold, reply)
        m.write(prefix := f"for{target}", asked, "system")
        _say(bench, ours, messages, reply[:1], **_forcing(cold, reply[:1]))

        def over_http(draft, messages=messages, reply=reply, forced=forced):
            return lambda: _say(bench, ours, messages, reply, draft=draft, **forced)

        def through_files(draft, m=m, prefix=prefix, forced=forced):
            def run():
                (m / prefix / "options.json").write_text(json.dumps(forced | {"draft": draft}))
                return timed(m.ask, prefix, "Go on.")

            return run

        for way, runner in ("HTTP", over_http), ("files", through_files):
            times = bench.medians(runner(True), runner(False))
            name = f"{what}, {ours.model}, {way}"
            yield Row(name, *times, "s", "kvfs without drafts", "lead", target)


def _drafter(bench):
    """Against a step at the start of a context, since SmolLM2 has no deeper one of that size."""
    with closing(bench.cold("smollm2")) as cold:
        tokens = np.array(cold.tokenize(git("log", "-p", HISTORY)[:600_000])[:101_000], np.int32)
        prompt, answer = tokens[:100_000], tokens[100_000:].tolist()
        (step,) = bench.medians(lambda: timed(cold.decode, answer[:1]), repeats=51)
    (start,) = bench.medians(lambda: timed(Drafter, prompt), repeats=21)
    drafter = Drafter(prompt)
    each = timed(lambda: [(drafter.guess(63), drafter.add(t)) for t in answer]) / len(answer)
    name = "The drafter on 100,000 tokens"
    yield Row(f"{name}, for a token", 1000 * each, 1000 * step, "ms", "a step", "within", 0.02)
    yield Row(f"{name}, to start", 1000 * start, 0, "ms", "", "limit", 10)
