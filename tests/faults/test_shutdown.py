import errno
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from harness import wait_until
from tests.support import fails_with, text

WAYS = {
    "SIGTERM": "kill {pid}",
    "kvfs unmount": "! kvfs unmount --timeout 0 {path} 2> /dev/null",
    "umount": "fusermount3 -u {path}",  # what umount does, for a user who is not root
}


@pytest.mark.parametrize("way", WAYS)
def test_shutdown_during_a_prefill_and_a_generation_keeps_all_finished_work(mount, way):
    m = mount("tiny-hybrid", http=True)
    m.write("asked", text(600, 1))
    m.sh("""echo '{"max_tokens": 30000}' > asked/options.json; echo Q > asked/ask""")
    m.write("long", text(30000), "draft")
    m.sh("mv long/draft long/prompt")
    with ThreadPoolExecutor(1) as pool:
        request = {"prompt": text(600, 2), "temperature": 0}
        reply = pool.submit(httpx.post, f"{m.url}/v1/completions", json=request, timeout=60)
        wait_until(lambda: m.stat("computed_tokens") > 3000 and m.stat("running_jobs") == 3)
        progress = int(m.status("long").split()[1].split("/")[0])
        m.sh("cd /; " + WAYS[way].format(pid=m.daemon.pid, path=m.path))
        assert reply.result().status_code == 503
    assert m.daemon.wait(30) == 0
    if way == "umount" and m.log == "fuse: writing device: Invalid argument\n":
        m.expected_log = m.log  # from libfuse, when a notice to the kernel crosses the unmount
    m.start()
    assert progress <= m.meta("long")["cached_tokens"] < 30000
    assert m.status("asked") == "ready\nask: kvfs stopped before it was answered: write it again"
    assert not (m / "asked/answer").exists()
    assert [m.status(conversation) for conversation in (m / "auto").iterdir()] == ["ready"]


def test_a_waiting_writer_is_told_of_a_shutdown(mount):
    m = mount()
    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(m.write, "a", text(30000))
        wait_until(lambda: m.stat("computed_tokens"))
        assert m.stop() == 0
        with fails_with(errno.ECANCELED):
            writer.result()
    assert (m.start() / "a/prompt").read_text() == text(30000)


def test_an_exception_in_a_handler_does_not_end_the_daemon(mount):
    broken = "from kvfs.namespace.reports import Reports; Reports.meta = None"
    m = mount(command=[sys.executable, "-c", f"{broken}; from kvfs.cli import main; main()"])
    m.expected_log = "TypeError"
    m.write("a", text(300))
    with fails_with(errno.EIO):
        (m / "a/meta.json").read_text()
    m.assert_answers("a", text(300))
