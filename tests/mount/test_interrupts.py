import signal
import subprocess
import time
from contextlib import contextmanager

import pytest

from harness import wait_until
from tests.support import DENSE_AND_HYBRID, text

LONG = 30000
# Each opens the file in one thread and closes it in another.
NODE_WRITER = """exec node -e "fs.promises.writeFile('a/prompt', fs.readFileSync('{}'))" """
THREADED_WRITER = """exec python3 -c 'if 1:
    from concurrent.futures import ThreadPoolExecutor
    with ThreadPoolExecutor() as pool:
        file = pool.submit(open, "a/prompt", "w").result()
    file.write(open("{}").read())
    file.close()'"""


@contextmanager
def running(m, script):
    """A script in its own process group, as a terminal's job would be."""
    # A test run in the background inherits an ignored SIGINT.
    command = ["env", "--default-signal=INT", "bash", "-c", f'cd "$0"; {script}', m.path]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, process_group=0, **quiet) as process:
        try:
            yield process
        finally:
            process.kill()


def interrupt(process, how):
    subprocess.run(["kill", f"-{how.name}", "--", f"-{process.pid}"], check=True)
    process.wait(5)  # far less than the work would take; the benchmark times it


def stopped(m):
    return m.stat("running_jobs") + m.stat("waiting_jobs") == 0


@pytest.mark.parametrize(
    ("model", "how", "writer"),
    [
        ("tiny-dense", signal.SIGINT, "exec cp {} a/prompt"),
        ("tiny-hybrid", signal.SIGKILL, "exec cp {} a/prompt"),
        ("tiny-dense", signal.SIGTERM, "{{ cat {}; }} > a/prompt"),
        ("tiny-dense", signal.SIGINT, NODE_WRITER),
        ("tiny-dense", signal.SIGKILL, THREADED_WRITER),
    ],
)
def test_an_interrupted_writer_is_freed_and_finished_chunks_are_kept(
    mount, tmp_path, model, how, writer
):
    m = mount(model)
    (tmp_path / "long").write_text(text(LONG))
    with running(m, "mkdir a; " + writer.format(tmp_path / "long")) as process:
        wait_until(lambda: m.stat("computed_tokens") > 1000)
        interrupt(process, how)
    wait_until(lambda: stopped(m))
    computed = m.stat("computed_tokens")
    assert computed < LONG
    assert (m / "a/prompt").read_text() == text(LONG)
    m.restart()
    assert m.status("a") == f"partial {computed // 256 * 256}/{LONG}"


def test_a_writer_that_is_killed_before_it_closes_does_not_wait(mount, tmp_path):
    m = mount()
    (tmp_path / "long").write_text(text(LONG))
    with running(m, f"mkdir a; exec tail -c +1 -f {tmp_path}/long > a/prompt") as process:
        wait_until(lambda: (m / "a/prompt").exists() and (m / "a/prompt").stat().st_size == LONG)
        interrupt(process, signal.SIGKILL)
    wait_until(lambda: stopped(m))
    assert m.stat("computed_tokens") < LONG


@pytest.mark.parametrize("model", DENSE_AND_HYBRID)
def test_work_goes_on_while_somebody_wants_it(mount, tmp_path, model):
    m = mount(model)
    (tmp_path / "long").write_text(text(12000))
    m.sh("""mkdir a; echo '{"max_tokens": 32}' > a/options.json""")
    with running(m, f"exec cp {tmp_path}/long a/prompt") as process:
        wait_until(lambda: m.stat("computed_tokens"))
        (m / "a/ask").write_text("Q:")
        interrupt(process, signal.SIGINT)
    assert m.cold.agrees(text(12000) + "Q:", (m / "a/answer").read_text())


def test_generation_stops_with_its_last_interrupted_reader_but_not_for_head(mount):
    m = mount()
    m.write("a", text(300))
    m.sh("""echo '{"max_tokens": 30000}' > a/options.json; echo Q > a/ask; head -c 5 a/answer""")
    with running(m, "exec cat a/answer") as first, running(m, "exec cat a/answer") as second:
        time.sleep(0.3)
        interrupt(first, signal.SIGINT)
        generated = m.stat("generated_tokens")
        wait_until(lambda: m.stat("generated_tokens") > generated + 200)
        interrupt(second, signal.SIGKILL)
    wait_until(lambda: stopped(m), 5)
    assert not (m / "a/answer").exists()


def test_killing_300_clients_in_mid_call_never_freezes_the_daemon(mount):
    m = mount("tiny-dense", http=True)
    m.write("a", text(300))
    for number in range(300):
        with running(m, "while :; do test -e a/status; done"):
            time.sleep(0.004 + number % 5 / 1000)
        # Over HTTP, because another call on the mount would wake a frozen daemon.
        subprocess.run(["curl", "-sfm", "5", "-o", "/dev/null", f"{m.url}/health"], check=True)
