"""Runs mixed file and HTTP clients under a tight quota, and fails on a wrong answer, a hang,
an overrun, or growth of the daemon's memory or descriptors."""

import argparse
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from workload import Client

from cold import Cold
from harness import Mount, disk_bytes, model_path
from kvfs.daemon.check import check

MIB = 2**20
QUOTA = 8 * MIB
HANG_SECONDS = 60


def soak(m, clients, seconds):
    """Returns samples of the daemon's memory and descriptors, and the count of checked answers."""
    cold, oracle, stop = Cold(model_path(m.model)), threading.Lock(), threading.Event()
    last_step = dict.fromkeys(clients, time.monotonic())

    def work(client):
        checked = 0
        while not stop.is_set():
            client.step(m.path, m.url)
            last_step[client] = time.monotonic()
            with oracle:
                checked += client.check_answers(cold)
        client.verify(m.path)
        return checked

    samples, deadline = [], time.monotonic() + seconds
    with ThreadPoolExecutor(len(clients)) as pool:
        workers = [pool.submit(work, client) for client in clients]
        try:
            while time.monotonic() < deadline and not any(worker.done() for worker in workers):
                assert disk_bytes(m.cache) <= QUOTA, "the quota was overrun"
                if time.monotonic() - min(last_step.values()) > HANG_SECONDS:
                    m.daemon.kill()
                    raise TimeoutError("a client hangs")
                samples.append((m.memory("VmRSS"), len(os.listdir(f"/proc/{m.daemon.pid}/fd"))))
                time.sleep(0.1)
        finally:
            stop.set()
    return samples, sum(worker.result() for worker in workers)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--model", default="tiny-hybrid")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    clients = [Client(f"c{n}", f"{options.seed} {n}") for n in range(options.clients)]
    with TemporaryDirectory() as root:
        with Mount(
            Path(root), options.model, "--quota", QUOTA, "-c", 4096, "-t", 1, http=True
        ) as m:
            samples, answers = soak(m, clients, 60 * options.minutes)
            stats = m.stats()
        problems = check(m.cache).problems + m.log.splitlines()
    # The first quarter is the warm-up, in which the bounded caches fill.
    quarter = len(samples) // 4
    (memory, fds), (last_memory, last_fds) = (
        map(median, zip(*part, strict=True))
        for part in (samples[quarter : 2 * quarter], samples[-quarter:])
    )
    print(f"{answers:,} answers checked, {stats['evicted_chunks']:,} blobs evicted")
    print(f"second quarter to last: memory {memory / MIB:.0f} to {last_memory / MIB:.0f} MiB,")
    print(f"descriptors {fds:.0f} to {last_fds:.0f}")
    if last_memory > 1.1 * memory or last_fds > fds + options.clients:
        problems.append("the daemon is growing")
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
