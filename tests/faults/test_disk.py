import errno
import subprocess
from contextlib import contextmanager

import httpx
import pytest

from tests.support import fails_with, needs_root, text

pytestmark = needs_root


@contextmanager
def tmpfs(path, options):
    path.mkdir(exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", path], check=True)
    try:
        yield path
    finally:
        subprocess.run(["umount", "-l", path], check=True)


@pytest.fixture
def small_disk(tmp_path):
    with tmpfs(tmp_path / "disk", "size=12M") as disk:
        yield disk


def assert_generation_goes_on(m, prefix, prompt):
    assert m.cold.agrees(prompt + "Q:", m.ask(prefix, "Q:"))
    request = {"prompt": text(700, 7), "max_tokens": 32, "temperature": 0}
    reply = httpx.post(f"{m.url}/v1/completions", json=request).json()
    assert m.cold.agrees(text(700, 7), reply["choices"][0]["text"])


def test_a_full_disk_fails_writers_but_not_answers_and_kvfs_recovers(small_disk, mount):
    m = mount("tiny-hybrid", "--quota", "1G", cache=small_disk / "cache", http=True)
    m.write("a", text(600))
    m.ask("a", "Q:", max_tokens=32)
    m.try_sh(f"cat /dev/zero > {small_disk}/filler")
    with fails_with(errno.ENOSPC):
        m.write("a", text(900))
    assert m.status("a").startswith("error: ") and "full" in m.status("a")
    assert_generation_goes_on(m, "a", text(900))
    (small_disk / "filler").unlink()
    m.sh("touch a/prompt")
    m.restart()
    assert m.state("a") == "ready"
    m.assert_answers("a", text(900))


def test_kvfs_evicts_rather_than_fill_the_disk(small_disk, mount):
    m = mount("tiny-dense", "--quota", "1G", cache=small_disk / "cache")
    for number in range(8):
        m.write(str(number), text(2000, number))
    assert (m.status("0"), m.status("7")) == ("partial 0/2000", "ready")
    assert int(m.sh(f"df --output=avail -B1 {small_disk}").split()[-1]) > 2**20


def test_io_errors_reach_writers_while_answers_go_on(mount):
    m = mount("tiny-hybrid", http=True)
    m.write("a", text(600))
    m.ask("a", "Q:", max_tokens=32)
    with tmpfs(m.cache / "tmp", "ro"):
        with fails_with(errno.EROFS):
            m.write("a", text(900))
        assert m.state("a") == "error: Read-only file system"
        assert_generation_goes_on(m, "a", text(900))
    m.assert_answers("a", text(900))
    assert m.state("a") == "ready"
