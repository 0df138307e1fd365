import itertools
import os
import random
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from workload import Client

from harness import disk_bytes, wait_until
from tests.support import DENSE_AND_HYBRID, KILLS, text

OLD, NEW, OTHER = text(400), text(400)[:300] + text(250, 1), text(300, 2)
# Each operation, and what each source may hold after a crash in it. The last is the outcome.
OPERATIONS = {
    "write": (f"printf '{NEW}' > a/prompt", {"a": [OLD, NEW]}),
    "append": ("printf more >> a/prompt", {"a": [OLD, OLD + "more"]}),
    "import": ("cp -r {export} b", {"a": [OLD], "b": [None, "", OTHER]}),
    "evict": ("echo 100K > .kvfs/quota", {"a": [OLD]}),
    "delete": ("rm -r a", {"a": [OLD, None]}),
}


def assert_no_space_leaks(m):
    m.settle()
    files = m.path.glob("**/chunks/*")
    listed = {(stat := file.stat()).st_ino: stat.st_size for file in files}
    assert sum(listed.values()) == m.stat("used_bytes") == disk_bytes(m.cache)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_crash_at_every_step(mount, tmp_path, operation):
    script, outcomes = OPERATIONS[operation]
    trigger, crashing = tmp_path / "crash", Path(__file__).parents[1] / "support/crashing.py"
    m = mount("tiny-hybrid", command=[crashing], env={"CRASH_FILE": str(trigger)})
    m.write("a", OLD)
    m.write("b", OTHER)
    m.sh(f"mv b {tmp_path}/export")
    m.stop()
    shutil.copytree(m.cache, before := tmp_path / "before")
    for step in itertools.count(1):
        shutil.rmtree(m.cache)
        shutil.copytree(before, m.cache)
        m.start()
        trigger.write_text(str(step))
        acknowledged = m.try_sh(script.format(export=tmp_path / "export")).returncode == 0
        survived = m.stop() == 0
        trigger.unlink()
        m.start()
        assert_no_space_leaks(m)
        for prefix, possible in outcomes.items():
            source = m / prefix / "prompt"
            found = source.read_text() if source.exists() else None
            # The shell's printf drops an error from close, so only its survival is a promise.
            promised = survived or (acknowledged and "printf" not in script)
            assert found in (possible[-1:] if promised else possible), step
            if found:
                m.assert_answers(prefix, found)
        if survived:
            break
        m.stop()
    assert step > 3


def lose_power(m, since, rng):
    """What was never synced may be empty, cut short or garbled."""
    for path in m.blobs():
        if path.stat().st_mtime >= since and rng.random() < 0.7:
            data = path.read_bytes()
            cut = rng.randrange(len(data))
            path.write_bytes(rng.choice([b"", data[:cut], data[:cut] + bytes(len(data) - cut)]))


@pytest.mark.timeout(10 * KILLS)
@pytest.mark.parametrize("model", DENSE_AND_HYBRID)
def test_kills_at_random_moments_under_mixed_load(mount, model):
    m, rng = mount(model, "--quota", "4M", "-c", 4096, http=True), random.Random(model)
    clients, answers = [Client(f"c{n}", f"{model} {n}", longest=500) for n in range(4)], 0

    def work(client, root):
        try:
            while True:
                client.step(root, m.url)
        except (OSError, httpx.TransportError):
            if m.daemon is not None:  # nothing may fail before the kill
                raise

    for kill in range(KILLS):
        # By descriptor, so that nothing lands in the bare mount point after the daemon is gone.
        root, since = os.open(m.path, os.O_PATH), time.time()
        with ThreadPoolExecutor(len(clients)) as pool:
            workers = [pool.submit(work, c, Path(f"/proc/self/fd/{root}")) for c in clients]
            try:
                if kill % 2:  # so that there are answers to check, however slow the machine
                    wait_until(lambda: any(client.answers for client in clients))
                time.sleep(rng.uniform(0.02, 0.2))
            finally:
                m.stop(signal.SIGKILL)
        os.close(root)
        for worker in workers:
            worker.result()
        if kill % 4 == 0:
            lose_power(m, since, rng)
        m.start()
        assert_no_space_leaks(m)
        for client in clients:
            client.verify(m.path)
            answers += client.check_answers(m.cold)
    assert answers > KILLS // 3
    m.sh("rm -rf ./*")  # damage that no answer has met yet would fail the final audit
    assert m.stat("used_bytes") == 0
