"""How soon the mount answers a glance while the daemon is busy."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

from benchmark.common import MIB, Row, prose
from benchmark.exports import fingerprint_of, restorable_payloads, write_export
from benchmark.moving import TWO_GB_TOKENS

# In a process of its own, so that the load's threads do not delay it. One glance in 10 ms.
_GLANCES = """
import os, select, sys, time
times = []
print(flush=True)
while not select.select([sys.stdin], [], [], 0.01)[0]:
    for glance in os.stat, lambda path: open(path, "rb").read():
        started = time.perf_counter()
        glance(sys.argv[1])
        times.append(time.perf_counter() - started)
print(1000 * sorted(times)[len(times) * 99 // 100], 1000 * max(times))
"""
_SLOW_DISK = """
import time
from kvfs.cli import main
from kvfs.files.database import Database

def apply(self, changes, apply=Database.apply):
    with self._lock:
        time.sleep(0.3)
    apply(self, changes)

Database.apply = apply
main()
"""


@contextmanager
def glancing(m, rows, load):
    m.write("glanced", "At a glance")
    command = [sys.executable, "-c", _GLANCES, m / "glanced/status"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as glances:
        glances.stdout.readline()
        yield
        p99, worst = map(float, glances.communicate()[0].split())
    name = f"stat and cat status during {load}, 99th percentile (worst {worst:.0f} ms)"
    rows.append(Row(name, p99, 0, "ms", "", "limit", 50))


def responsiveness(bench):
    rows = []

    def complete(m, prompts):
        def request(prompt):
            body = {"prompt": prompt, "max_tokens": 1}
            bench.http.post(f"{m.url}/v1/completions", json=body).raise_for_status()

        with ThreadPoolExecutor(len(prompts)) as pool:
            list(pool.map(request, prompts))

    with bench.mount("tiny-dense", http=True) as m, closing(bench.cold("tiny-dense")) as cold:
        body = json.dumps({"prompt": [-1] * (4 * MIB - 9)})
        with glancing(m, rows, "16 MiB invalid bodies"):
            for _ in range(bench.repeats):
                assert bench.http.post(f"{m.url}/v1/completions", content=body).status_code == 400
        opening = prose(cold, 8000, 0)
        with glancing(m, rows, "256 requests that share an opening"):
            complete(m, [f"{opening} {number}" for number in range(256)])

    with socket.create_server(("127.0.0.1", 0), backlog=128) as silent:
        env = {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "key", "AWS_ALLOW_HTTP": "true"}
        env["AWS_ENDPOINT"] = f"http://127.0.0.1:{silent.getsockname()[1]}"
        options = "--remote", "s3://kvfs", "--remote-read-only"
        with bench.mount("tiny-dense", *options, env=env, http=True) as m:  # noqa: SIM117
            with glancing(m, rows, "45 requests to a stalled remote"):
                complete(m, [f"{number} is a number that nobody has seen" for number in range(45)])

    with bench.mount("smollm2", "-c", TWO_GB_TOKENS + 512) as m:
        with closing(bench.cold("smollm2")) as cold:
            export, text = bench.directory() / "large", prose(cold, TWO_GB_TOKENS, 0)
            write_export(
                export, fingerprint_of(m), text, cold.tokenize(text), restorable_payloads(cold)
            )
        os.sync()
        with glancing(m, rows, "an import of 2 GB"):
            m.sh(f"cp -r {export} .; cat large/meta.json", 600)
        os.sync()
        with glancing(m, rows, "the deletion of 2 GB"):
            m.sh("echo clear > .kvfs/ctl; sleep 0.5")

    with bench.mount("tiny-dense", command=[sys.executable, "-c", _SLOW_DISK]) as m:
        m.sh(
            "for n in {0..4}; do mkdir p$n; echo Text $n > p$n/prompt; echo Note > p$n/notes; done"
        )
        m.restart()
        with glancing(m, rows, "commits that take 0.3 s"):
            m.sh("""for n in {0..4}; do
                echo $n > file$n & sleep 0.05; cat p$n/notes p$n/tokens; echo Q > p$n/ask; wait
            done""")
    return rows
