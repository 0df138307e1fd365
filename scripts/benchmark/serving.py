"""Single requests: returning to a conversation, generating, and what is spent outside the model."""

import itertools
import json
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from benchmark.common import Row, prose, timed
from benchmark.peers import Kvfs, LlamaServer
from harness import Mount, turn, wait_until

GENERATED = 256
NEVER_END = {"0": -100, "2": -100}  # a logit bias against the end of the turn
_PLAINLY = {"logit_bias": NEVER_END, "draft": False}  # a small model soon repeats itself


def comeback(bench):
    shared, own = 4096 * bench.scale, 1024 * bench.scale
    with (
        closing(bench.cold(bench.model)) as cold,
        Kvfs(bench, bench.model, 2 * shared) as ours,
        LlamaServer(bench, bench.model, 2 * shared) as theirs,
    ):
        opening = turn("system", prose(cold, shared, 0))

        def visitor(server):
            histories = [[opening, turn("user", prose(cold, own, seed))] for seed in (1, 2, 3)]
            turns = itertools.cycle(histories)

            def visit():
                history = next(turns)
                seconds, reply, _ = server.chat(0, history, max_tokens=4)
                # With the template's 12 tokens, that makes 24 new ones.
                history += [turn("assistant", reply), turn("user", prose(cold, 12, len(history)))]
                return seconds

            for _ in histories:
                visit()
            return visit

        times = bench.medians(visitor(ours), visitor(theirs), repeats=2 * bench.repeats)
    name = f"Return to a conversation of {shared:,} + {own:,} tokens"
    yield Row(name, *times, "s", "llama-server", "lead", 10)


def generation(bench):
    count = GENERATED * bench.scale
    options = {"max_tokens": count, **_PLAINLY}
    with Kvfs(bench, bench.model, 16384) as ours, LlamaServer(bench, bench.model, 16384) as theirs:
        m = ours.mount
        m.write("story", "Once upon a time")
        (m / "story/options.json").write_text(json.dumps(options))

        def over_http(server):
            url = f"{server.url}/v1/completions"
            return lambda n: bench.stream(url, prompt=f"Once upon a time {n}", **options)

        def through_files(number):
            m.ask("story", f" {number}", f"{number}.")

        for width in 1, 4:
            with ThreadPoolExecutor(width) as pool:

                def at_once(request, width=width, pool=pool):
                    def run():
                        m.settle()
                        return timed(lambda: list(pool.map(request, range(width))))

                    return run

                requests = through_files, over_http(ours), over_http(theirs)
                *mine, peer = bench.medians(*map(at_once, requests), repeats=2 * bench.repeats + 1)
            for way, seconds in zip(("files", "HTTP"), mine, strict=True):
                name = f"Generating {count} tokens, {width} at once, {way}"
                yield Row(name, seconds, peer, "s", "llama-server", "lead", 0.95)


def neighbour(bench):
    """The daemon is in the background, as users have it, and so in its own scheduling group."""
    m = Mount(bench.directory(), bench.model)
    subprocess.run([*m.command, *m.arguments()], env=m.env, check=True)
    try:
        m.write("story", "Once upon a time")
        options = {"max_tokens": GENERATED * bench.scale, **_PLAINLY}

        def quiet():
            return timed(lambda: m.ask("story", " there", **options))

        def beside_another():
            with subprocess.Popen(["sh", "-c", "while :; do :; done"]) as busy:
                try:
                    return quiet()
                finally:
                    busy.kill()

        times = bench.medians(beside_another, quiet, repeats=2 * bench.repeats + 1)
    finally:
        subprocess.run([*m.command, "unmount", m.path], check=True)
    name = f"Generating {options['max_tokens']} tokens beside a busy process"
    yield Row(name, *times, "s", "a quiet machine", "within", 2)


def overhead(bench):
    with (
        closing(bench.cold("tiny-dense")) as cold,
        Kvfs(bench, "tiny-dense", 110_000) as ours,
        LlamaServer(bench, "tiny-dense", 110_000) as theirs,
    ):
        opening = [turn(("user", "assistant")[n % 2], prose(cold, 488, n)) for n in range(200)]

        def talker(server, decoding):
            history = list(opening)

            def talk():
                history.append(turn("user", prose(cold, 50, len(history))))
                url, request = f"{server.url}/v1/chat/completions", {"messages": history}
                body = json.dumps(request | {"max_tokens": 1, "temperature": 0})
                started = time.perf_counter()
                reply = bench.http.post(url, content=body).json()
                seconds = time.perf_counter() - started
                history.append(turn("assistant", reply["choices"][0]["message"]["content"]))
                ours.mount.settle()
                return 1000 * (seconds - decoding(reply))

            talk()
            return talk

        def our_decoding(reply):
            (conversation,) = (ours.mount / "auto").iterdir()
            return ours.mount.last(conversation)["decode_seconds"]

        def their_decoding(reply):
            return (reply["timings"]["prompt_ms"] + reply["timings"]["predicted_ms"]) / 1000

        talkers = talker(ours, our_decoding), talker(theirs, their_decoding)
        times = bench.medians(*talkers, repeats=7 * bench.repeats)
    name = "Time outside decoding, one turn on 100,000 tokens"
    yield Row(name, *times, "ms", "llama-server", "lead", 2)


def interrupt(bench):
    with closing(bench.cold("smollm2")) as cold, bench.mount("smollm2") as m:
        (source := bench.directory() / "prompt").write_text(prose(cold, 7680, 0))

        def freed():
            before = m.stat("computed_tokens")
            with subprocess.Popen(["env", "--default-signal=INT", "cp", source, m.path]) as writer:
                wait_until(lambda: m.stat("computed_tokens") > before)
                writer.send_signal(signal.SIGINT)
                seconds = timed(writer.wait)
            m.settle()
            return seconds

        (seconds,) = bench.medians(freed)
    yield Row("Ctrl-C frees a waiting writer", seconds, 0, "s", "", "limit", 0.5)
