"""What the measurements share."""

import json
import os
import random
import re
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import median
from tempfile import mkdtemp
from typing import NamedTuple

import httpx

from cold import Cold
from harness import Mount, model_path
from kvfs.engine.child import JEMALLOC, jemalloc_helps

LONG = 7680
MIB = 2**20
_WORDS = re.findall(
    r"\w+",
    "the of and to in is that for with as file line test build error value return function change "
    "read write name list check run code user tool result time first next each",
)


class Row(NamedTuple):
    measure: str
    ours: float
    theirs: float
    unit: str
    peer: str
    # "lead": theirs / ours, which must reach the target. "within": ours / theirs, which must not
    # pass it. "limit": ours - theirs, likewise.
    kind: str
    target: float | None

    @property
    def ratio(self):
        if self.kind == "limit":
            return self.ours - self.theirs
        return self.theirs / self.ours if self.kind == "lead" else self.ours / self.theirs

    @property
    def met(self):
        if self.target is None:
            return None
        return self.ratio >= self.target if self.kind == "lead" else self.ratio <= self.target


@dataclass
class Bench:
    root: Path
    threads: int
    repeats: int
    seeds: list[int]
    scale: int
    models: list[str]
    ngrams: list[str] | None

    @property
    def allocator(self):
        """The environment that gives a peer the one that kvfs's engine has."""
        return {"LD_PRELOAD": JEMALLOC} if jemalloc_helps() else {}

    @property
    def model(self):
        """For rows that compute their whole prompt. SmolLM2's context holds 8,192 tokens."""
        return "smollm2" if self.scale == 1 else "tiny-dense"

    def directory(self):
        return Path(mkdtemp(dir=self.root))

    def mount(self, model, *options, **settings):
        options = "-t", self.threads, "--quota", "40G", *options
        return Mount(self.directory(), model, *options, **settings)

    def cold(self, model, context=8192):
        return Cold(model_path(model), context, self.threads)

    def medians(self, *contenders, repeats=None):
        """Run each in turn, again and again, so that the machine's moods touch all alike."""
        rounds = [[run() for run in contenders] for _ in range(repeats or self.repeats)]
        return [median(samples) for samples in zip(*rounds, strict=True)]

    @cached_property
    def http(self):
        return httpx.Client(
            timeout=3600, limits=httpx.Limits(max_connections=None, max_keepalive_connections=0)
        )

    def stream(self, url, **request):
        """Returns the seconds to the first token, the text, and the last chunk."""
        request = {"model": "model", "stream": True, "temperature": 0} | request
        started, first, text, last = time.perf_counter(), None, "", None
        with self.http.stream("POST", url, json=request) as response:
            assert response.is_success, response.read()
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    last = json.loads(line[6:])
                    for choice in last["choices"]:
                        piece = choice.get("text") or choice.get("delta", {}).get("content") or ""
                        if first is None and (piece or choice.get("finish_reason")):
                            first = time.perf_counter() - started
                        text += piece
        return first, text, last


def timed(action, *arguments):
    started = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - started


def prose(cold, count, seed):
    """Text of `count` tokens. Each word, with its space, is one token of SmolLM2."""
    words = "".join(f" {word}" for word in random.Random(seed).choices(_WORDS, k=count))
    return cold.text(cold.tokenize(words)[:count])


def bytes_written(pid):
    """What a process has sent towards the disk, journals included."""
    fields = dict(line.split(": ") for line in Path(f"/proc/{pid}/io").read_text().splitlines())
    return int(fields["write_bytes"])


def evict_pages(*paths):
    for path in paths:
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def first_token(m, prefix, question):
    (m / prefix / "options.json").write_text('{"max_tokens": 1}')
    return timed(m.ask, prefix, question)
