"""A store with thousands of prefixes, against an empty one."""

import itertools
import os
import subprocess
import time
from contextlib import closing

from benchmark.common import Row, prose, timed
from benchmark.exports import fingerprint_of, write_export
from harness import turn


def crowd(bench):
    count, exports = 2000 * bench.scale, bench.directory() / "many"
    with (
        closing(bench.cold("tiny-dense")) as cold,
        bench.mount("tiny-dense") as full,
        bench.mount("tiny-dense") as empty,
    ):
        fingerprint, body = fingerprint_of(full), prose(cold, 2554, 0)
        for number in range(count):
            text = f"{number:06d}{body}"
            write_export(exports / str(number), fingerprint, text, text.encode(), [bytes(999)] * 10)
        full.sh(f"cp -r {exports} .", 3600)
        assert len(full.blobs()) == 10 * count
        full.restart()
        os.sync()
        size = f"{count:,} prefixes"

        def mounting(m):
            return lambda: (m.stop(), timed(m.start))[1]

        times = bench.medians(mounting(full), mounting(empty))
        yield Row(f"Mount with {size}", *times, "s", "empty store", "limit", 2 * bench.scale)

        def listing(directory):
            command = ["ls", "-l", directory]
            return lambda: 1000 * timed(lambda: subprocess.run(command, stdout=subprocess.DEVNULL))

        times = bench.medians(listing(full / "many"), listing(exports), repeats=7 * bench.repeats)
        yield Row(f"ls -l of {size}", *times, "ms", "disk", "within", 2)

        def writing(m):
            texts = ((f"new{n}", f"#{n}" + prose(cold, 500, n)) for n in itertools.count())
            return lambda: 1000 * timed(m.write, *next(texts))

        times = bench.medians(writing(full), writing(empty), repeats=7 * bench.repeats)
        yield Row(f"One write among {size}", *times, "ms", "empty store", "within", 1.5)

        def evicting(m):
            return lambda: 1000 * timed(m.set_quota, m.stat("used_bytes") - 1)

        os.sync()  # or only the full store would have disk blocks to free
        times = bench.medians(evicting(full), evicting(empty), repeats=7 * bench.repeats)
        yield Row(f"One eviction among {size}", *times, "ms", "empty store", "within", 1.5)


def conversations(bench):
    count, numbers = 2000 * bench.scale, itertools.count()

    def chat(m):
        messages = [turn("system", "Be brief. " * 60), turn("user", f"Task {next(numbers)}")]
        request = {"messages": messages, "max_tokens": 1}
        bench.http.post(f"{m.url}/v1/chat/completions", json=request).raise_for_status()

    def chatting(m):
        def once():
            time.sleep(0.05)  # or the other daemon's work after its reply would be timed too
            return 1000 * timed(chat, m)

        return once

    with (
        bench.mount("tiny-dense", http=True) as full,
        bench.mount("tiny-dense", http=True) as empty,
    ):
        for _ in range(count):
            chat(full)
        assert len(os.listdir(full / "auto")) == count
        os.sync()
        times = bench.medians(chatting(full), chatting(empty), repeats=21 * bench.repeats)
    yield Row(f"One request among {count:,} conversations", *times, "ms", "none", "within", 1.5)
