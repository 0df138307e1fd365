import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import disk_bytes, wait_until
from tests.support import DENSE_AND_HYBRID, fails_with, text


@pytest.mark.parametrize("model", DENSE_AND_HYBRID)
def test_the_bytes_on_disk_never_pass_the_quota_with_several_writers(mount, model):
    quota = 3 * 2**20  # room for one of these prefixes or two, never for all that are running
    m, peak = mount(model, "--quota", quota), 0
    with ThreadPoolExecutor(6) as pool:
        writes = [pool.submit(m.write, f"p{n}", text(2200, n)) for n in range(12)]
        while not all(write.done() for write in writes):
            peak = max(peak, disk_bytes(m.cache))
    assert [write.exception() for write in writes] == [None] * 12
    assert quota / 2 < peak <= quota
    assert m.stat("used_bytes") == disk_bytes(m.cache)
    m.assert_answers("p0", text(2200, 0))


def test_eviction_takes_the_least_recently_used_from_its_end(mount):
    m = mount()
    for number, name in enumerate("abc"):
        m.write(name, text(1024, number))
    m.ask("a", "?", max_tokens=1)
    m.restart()
    m.set_quota(m.stat("used_bytes") * 6 // 12 + 100)
    assert [len(m.chunks(name)) for name in "abc"] == [4, 0, 2]
    assert m.chunks("c") == ["000000.kv", "000001.kv"]
    assert m.stat("evicted_chunks") == 6
    assert (m / "b/prompt").read_text() == text(1024, 1)


def test_a_pin_is_never_evicted_and_bounds_the_quota(mount):
    m = mount("tiny-dense", "--quota", "2M")
    m.write("pinned", text(1024))
    m.sh("touch pinned/pin")
    m.restart()
    for number in 1, 2:
        m.write(f"p{number}", text(900, number))
    assert m.status("pinned") == "ready"
    with fails_with(errno.EDQUOT):
        m.write("big", text(1500, 3))
    assert m.status("p2") == "ready"
    with fails_with(errno.EBUSY):
        m.set_quota("500K")
    m.sh("rm pinned/pin; echo 500K > .kvfs/quota")
    assert m.status("pinned").startswith("partial")


def test_optional_checkpoints_never_crowd_out_a_pinned_prefix(mount):
    m = mount("tiny-hybrid", "--quota", 1_690_000)
    m.sh("mkdir a; touch a/pin")
    m.write("a", text(3000))
    assert (m.status("a"), m.chunks("a", ".ckpt")) == ("ready", ["00002996.ckpt"])


def test_removing_what_was_listed_succeeds_though_it_was_evicted_meanwhile(mount):
    m = mount()
    m.write("a", text(1000))
    directory = os.open(m / "a/chunks", os.O_RDONLY)
    names = os.listdir(directory)
    m.set_quota(0)
    for name in names:
        os.unlink(name, dir_fd=directory)
    os.close(directory)
    assert (len(names), m.chunks("a")) == (4, [])


def test_an_open_chunk_is_not_evicted_and_counts_until_it_is_closed(mount):
    m = mount()
    m.write("a", text(256))
    with open(m / "a/chunks/000000.kv", "rb") as chunk:
        with fails_with(errno.EBUSY):
            m.set_quota(0)
        m.sh("rm -r a")
        assert len(chunk.read()) == m.stat("used_bytes")
    wait_until(lambda: m.stat("used_bytes") == 0)
