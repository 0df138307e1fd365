"""Moving stored state: into the context, within the mount, and in and out of it."""

import os
import resource
import shutil
import subprocess
import sys
from contextlib import closing, contextmanager

from benchmark.common import LONG, MIB, Row, evict_pages, first_token, prose, timed
from benchmark.exports import fingerprint_of, restorable_payloads, write_export
from benchmark.peers import Slots
from harness import model_path

TWO_GB_TOKENS = 340 * 256


def run(*command):
    return timed(lambda: subprocess.run(command, check=True))


@contextmanager
def imported(bench, length, **settings):
    """A mount that holds one SmolLM2 prefix, and the export that it came from."""
    export = bench.directory() / "document"
    with bench.mount("smollm2", "-c", length + 512, **settings) as m:
        with closing(bench.cold("smollm2")) as cold:
            text = prose(cold, length, 0)
            payloads = restorable_payloads(cold)
            write_export(export, fingerprint_of(m), text, cold.tokenize(text), payloads)
        run("cp", "-r", export, m.path)
        assert m.meta("document")["cached_tokens"] == length and not m.stat("computed_tokens")
        yield m, export


def restore(bench):
    length = LONG * bench.scale
    with imported(bench, length) as (m, _), closing(bench.cold("smollm2", length + 512)) as cold:
        shutil.copy(m / "document/state.bin", file := bench.directory() / "state.bin")
        for cache, prepare in ("warm", lambda *paths: None), ("cold", evict_pages):

            def ours(prepare=prepare):
                m.restart()
                prepare(*m.blobs())
                first_token(m, "document", " So")
                assert m.stat("restored_tokens") == length
                return 1000 * m.stat("restore_seconds")

            def theirs(prepare=prepare):
                cold.reset()
                prepare(file)
                return 1000 * timed(cold.load_file, file)

            os.sync()
            times = bench.medians(ours, theirs, repeats=3 * bench.repeats)
            name = f"Restore of {length:,} tokens, page cache {cache}"
            yield Row(name, *times, "ms", "llama_state_seq_load_file", "within", 1.3)


def copies(bench):
    length = LONG * bench.scale
    with (
        imported(bench, length) as (m, export),
        bench.mount("smollm2", "-c", length + 512) as empty,
    ):
        out = bench.directory() / "copy"

        def copy(origin, target, *flags):
            def once():
                os.sync()
                seconds = run("cp", "-r", *flags, origin, target)
                run("rm", "-r", target)
                return 1000 * seconds

            return once

        contenders = copy(m / "document", out), copy(export, empty / "copy"), copy(export, out)
        exported, brought, plain = bench.medians(*contenders, repeats=3 * bench.repeats)
        yield Row(
            f"Export of {length:,} tokens by cp -r", exported, plain, "ms", "disk", "within", 4
        )
        yield Row(
            f"Import of {length:,} tokens by cp -r", brought, plain, "ms", "disk", "within", 4
        )
        shutil.copy(m / "document/state.bin", state := bench.directory() / "state")
        with (_slot if bench.scale == 1 else _bare_sequence)(bench, state, length) as (file, save):

            def saving():
                file.unlink()
                os.sync()
                return 1000 * timed(save)

            fork = copy(m / "document", m / "fork", "-al")
            times = bench.medians(fork, saving, repeats=3 * bench.repeats)
        yield Row(f"cp -al of {length:,} tokens", *times, "ms", "slot save", "lead", 2)


@contextmanager
def _slot(bench, state, length):
    """A slot that holds a sequence file's state. Yields the file that it saves to, and how."""
    with Slots(bench, "smollm2", length + 512) as slots:
        file = state.rename(slots.directory / "state")
        assert slots.slot("restore", file.name)["n_restored"] == length
        yield file, lambda: slots.slot("save", file.name)


@contextmanager
def _bare_sequence(bench, state, length):
    """The library call behind a slot save. llama-server holds SmolLM2 to its 8,192 tokens."""
    with closing(bench.cold("smollm2", length + 512)) as cold:
        tokens = cold.load_file(state)
        yield state, lambda: cold.save_file(state, tokens)


_BARE = """
import sys, cold, re
bare = cold.Cold(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
bare.logits([100] * int(sys.argv[4]))
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def _file_pages(pid):
    """The resident pages of mapped files, as (device, inode, page in the file)."""
    size, pages = resource.getpagesize(), set()
    with open(f"/proc/{pid}/maps") as maps, open(f"/proc/{pid}/pagemap", "rb") as table:
        for span, _, offset, device, inode, *_ in map(str.split, maps):
            if inode != "0":
                start, end = (int(address, 16) // size for address in span.split("-"))
                entries = memoryview(os.pread(table.fileno(), 8 * (end - start), 8 * start))
                for page, entry in enumerate(entries.cast("Q"), int(offset, 16) // size):
                    if entry >> 61 == 0b101:  # present, not swapped, and the file's own
                        pages.add((device, inode, page))
    return pages


def _peak_memory(m):
    """The sum of each process's peak, with a page that several of them map counted once."""
    pages = [_file_pages(pid) for pid in (m.daemon.pid, *m.children().values())]
    repeats = sum(map(len, pages)) - len(set().union(*pages))
    return m.memory() - repeats * resource.getpagesize()


def memory(bench):
    def bare(*sizes):
        command = [sys.executable, "-c", _BARE, model_path("smollm2"), *map(str, sizes)]
        return int(subprocess.check_output(command)) / 1024

    with closing(bench.cold("smollm2")) as cold, bench.mount("smollm2", http=True) as m:
        m.write("document", prose(cold, 2048, 0))
        bench.stream(f"{m.url}/v1/completions", prompt=prose(cold, 2048, 1), max_tokens=16)
        peaks = _peak_memory(m) / MIB, bare(8192, bench.threads, 2048)
    yield Row("Peak memory, prefilling and serving", *peaks, "MiB", "bare context", "limit", 143)
    with imported(bench, TWO_GB_TOKENS, http=True) as (m, _):
        first_token(m, "document", " So")
        assert m.stat("restored_tokens") == TWO_GB_TOKENS
        peaks = _peak_memory(m) / MIB, bare(TWO_GB_TOKENS + 512, bench.threads, 1)
    yield Row(
        "Peak memory, importing and restoring 2 GB", *peaks, "MiB", "bare context", "limit", 143
    )
