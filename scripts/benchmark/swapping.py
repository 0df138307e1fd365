"""Coming back to a long prompt after its model was unloaded."""

import itertools
import json
import time
from contextlib import closing
from statistics import median

from benchmark.common import LONG, Row, prose, timed
from benchmark.peers import LlamaServer
from harness import model_path, wait_until

MODELS = "smollm2", "smollm2-360m"
IDLE_SECONDS = 2


class Router(LlamaServer):
    def __init__(self, bench, *arguments):
        super().__init__(bench, None, 8192)
        self.arguments = list(arguments)

    def source(self):
        return self.arguments

    def command(self, port):
        """With kvfs's allocator, and none of the models that this user has downloaded."""
        allocator = self.bench.allocator
        return super().command(port)[0], allocator | {"LLAMA_CACHE": str(self.directory)}


def swap(bench):
    """kvfs's helper processes have ended too by the time of each request."""
    directory = bench.directory()
    for name in MODELS:
        (directory / f"{name}.gguf").symlink_to(model_path(name))
    with closing(bench.cold(MODELS[0])) as cold:
        document = prose(cold, LONG, 7)
    arguments = "--models-dir", directory, "--models-max", 1
    with bench.mount(MODELS[0], *arguments, http=True) as m, Router(bench, *arguments) as router:
        for name in MODELS:
            _prefill(m, name, document)
        ways = (
            _through_files(m),
            _over_http(bench, m, document),
            _over_http(bench, router, document),
        )
        times = {name: [] for name in MODELS}
        for _, name in itertools.product(range(bench.repeats), MODELS):
            other, taken = MODELS[name == MODELS[0]], []
            for way in ways:
                if way is not ways[-1]:
                    way(other)
                    m.settle()
                    time.sleep(IDLE_SECONDS + 0.5)
                taken.append(way(name))
                m.settle()
            times[name].append(taken)
    for name in MODELS:
        *ours, theirs = map(median, zip(*times[name], strict=True))
        for way, seconds in zip(("files", "HTTP"), ours, strict=True):
            measure = f"First token of {LONG:,} after a swap to {name}, {way}"
            yield Row(measure, seconds, theirs, "s", "llama-server's router", "lead", 15)


def sleep(bench):
    name = MODELS[0]
    with closing(bench.cold(name)) as cold:
        document = prose(cold, LONG, 8)
    idle = "--sleep-idle-seconds", IDLE_SECONDS
    with (
        bench.mount(name, *idle, http=True) as m,
        Router(bench, "-m", model_path(name), *idle) as peer,
    ):
        _prefill(m, name, document)
        asleep = []

        def after_a_sleep(way):
            def run():
                time.sleep(IDLE_SECONDS + 1.5)
                wait_until(lambda: not m.children())
                asleep.append(m.memory("VmRSS"))
                return way(name)

            return run

        ways = _through_files(m), _over_http(bench, m, document), _over_http(bench, peer, document)
        ways[-1](name)
        *ours, theirs = bench.medians(*map(after_a_sleep, ways))
    for way, seconds in zip(("files", "HTTP"), ours, strict=True):
        measure = f"First token of {LONG:,} after a sleep, {way}"
        yield Row(measure, seconds, theirs, "s", "llama-server", "lead", 15)
    yield Row("Memory asleep", max(asleep) / 1e6, 0, "MB", "", "limit", 150)


def _prefill(m, name, document):
    (m / name).mkdir()
    (m / name / "options.json").write_text(json.dumps({"model": name, "max_tokens": 1}))
    m.write(name, document)


def _through_files(m):
    questions = itertools.count()
    return lambda name: timed(m.ask, name, f" In short, {next(questions)}:")


def _over_http(bench, server, document):
    questions = itertools.count()

    def ask(name):
        prompt = f"{document} In brief, {next(questions)}:"
        return bench.stream(
            f"{server.url}/v1/completions", model=name, prompt=prompt, max_tokens=1
        )[0]

    return ask
