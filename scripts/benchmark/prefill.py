"""Cold prefills, and what a stored or a remote one saves."""

import itertools
import shutil
from contextlib import closing
from statistics import median
from uuid import uuid4

from benchmark.common import LONG, MIB, Row, first_token, prose, timed
from benchmark.peers import Kvfs, Slots
from harness import disk_bytes, s3_server, weed_path


def cold_prefill(bench):
    model, length = bench.model, LONG * bench.scale
    with closing(bench.cold(model, length + 512)) as cold, Kvfs(bench, model, length + 512) as ours:
        m, texts = ours.mount, (f"{n}" + prose(cold, length - 1, n) for n in itertools.count())

        def through_files():
            return timed(m.write, "document", next(texts))

        def over_http():
            seconds = bench.stream(f"{m.url}/v1/completions", prompt=next(texts), max_tokens=1)[0]
            m.settle()
            return seconds

        def without_jemalloc():
            with bench.mount(model, "-c", length + 512, env={"LD_PRELOAD": ""}) as plain:
                return timed(plain.write, "document", next(texts))

        def bare():
            return timed(cold.logits, cold.tokenize(next(texts)))

        def restored():
            return first_token(m.restart(), "document", " In short:")

        files, http, plain, floor = bench.medians(through_files, over_http, without_jemalloc, bare)
        (warm,) = bench.medians(restored)
        ours.process = m.daemon
    for way, seconds in ("files", files), ("HTTP", http):
        yield Row(
            f"Cold prefill of {length:,} tokens, {way}", seconds, floor, "s", "floor", "lead", 0.97
        )
    yield Row("The same, files", files, plain, "s", "without jemalloc", "lead", None)
    yield Row("First token of a short ask after a restart", warm, files, "s", "cold", "lead", 50)


def disk(bench):
    model, shared, own = bench.model, 4096 * bench.scale, 256 * bench.scale
    with (
        closing(bench.cold(model)) as cold,
        bench.mount(model, "-c", 2 * shared) as m,
        Slots(bench, model, 2 * shared) as slots,
    ):
        for number in range(16):
            text = prose(cold, shared, 0) + prose(cold, own, number + 1)
            m.write(str(number), text)
            bench.stream(f"{slots.url}/v1/completions", prompt=text, max_tokens=1)
            slots.slot("save", number)
        ours = disk_bytes(m.cache) + (m.cache / "kvfs.db").stat().st_size
        theirs = sum(path.stat().st_size for path in slots.directory.iterdir())
    name = f"Disk for 16 prefixes of {shared:,} + {own:,} tokens"
    yield Row(name, ours / MIB, theirs / MIB, "MiB", "slot files", "lead", 8)


def remote(bench):
    if not weed_path():
        print("  skipped: SeaweedFS (weed) is not installed")
        return
    model, length = bench.model, LONG * bench.scale
    with s3_server(bench.directory()) as environment, closing(bench.cold(model)) as cold:
        text, url, besides = prose(cold, length, 0), None, []

        def fresh_daemon(*options):
            with bench.mount(model, "-c", length + 512, *options, env=environment) as m:
                seconds = timed(m.write, "document", text) + first_token(
                    m, "document", " In short:"
                )
                besides.append(seconds - m.stat("decode_seconds"))
                m.sh(f"cd /; kvfs unmount {m.path}", 600)
            shutil.rmtree(m.cache)
            return seconds

        def miss():
            nonlocal url
            return fresh_daemon("--remote", url := f"s3://kvfs/{uuid4()}")

        alone, _, hit = bench.medians(fresh_daemon, miss, lambda: fresh_daemon("--remote", url))
    # Decoding varies by more than a miss costs, so only the time outside it is compared.
    missed = alone + median(besides[1::3]) - median(besides[0::3])
    yield Row(f"First token of {length:,} from S3", hit, alone, "s", "cold", "lead", 20)
    yield Row("Cold prefill with a remote miss", missed, alone, "s", "no remote", "within", 1.02)
