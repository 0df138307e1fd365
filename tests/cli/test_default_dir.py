import itertools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness import Mount, model_path
from kvfs.daemon import default_dir
from kvfs.daemon.mounts import filesystem_at
from kvfs.errors import CannotStart
from tests.support import assert_refused, kvfs, snapshot, text

FORMAT_1 = Path(__file__).parents[1] / "fixtures/format-1"


def contents(directory):
    return {path.relative_to(directory): data for path, data in snapshot(directory).items()}


@pytest.fixture
def home(tmp_path):
    """A user whose files are still in the old default directory, and who gives no --cache-dir."""
    m = Mount(tmp_path, "tiny-dense", "-t", 1, cache=tmp_path / ".cache/kvfs")
    env = {"HOME": str(tmp_path), "XDG_CACHE_HOME": "", "XDG_STATE_HOME": ""}
    m.new = tmp_path / ".local/state/kvfs"
    m.kvfs = lambda *arguments: kvfs(*arguments, env=env)
    m.mount = lambda *options: m.kvfs("mount", m.path, "-m", model_path(m.model), *options)
    with m:
        m.write("a", text(600))
        assert_refused(m.kvfs("mount", tmp_path, "-m", model_path(m.model)), "is in use by")
    yield m
    if filesystem_at(m.path):
        kvfs("unmount", m.path)


def test_the_old_default_is_carried_over_once_and_then_survives_a_cleaner(home, tmp_path):
    assert home.kvfs("check").stdout.startswith("3 whole blobs")
    assert home.mount("--cache-dir", home.cache).returncode == 0
    assert home.status("a") == "ready" and not home.new.exists()
    kvfs("unmount", home.path)
    assert home.mount().returncode == 0
    kvfs("unmount", home.path)
    assert os.listdir(tmp_path / ".cache") == []
    shutil.copytree(FORMAT_1, home.cache)  # made later, with --cache-dir
    assert home.mount().returncode == 0
    assert contents(home.cache) == contents(FORMAT_1)
    kvfs("unmount", home.path)
    shutil.rmtree(tmp_path / ".cache")
    assert home.mount().returncode == 0
    assert (home.status("a"), home.stat("computed_tokens")) == ("ready", 0)


def test_a_backup_skips_the_state_and_still_mounts(mount, tmp_path):
    m = mount()
    m.write("a", text(600))
    m.stop()
    script = (
        "tar -c --exclude-caches-all cache | (rm -rf cache.new; mkdir cache.new; tar -xC cache.new)"
    )
    subprocess.run(
        ["bash", "-eo", "pipefail", "-c", script],
        cwd=m.cache.parent,
        check=True,
        capture_output=True,
    )
    m.cache = m.cache.parent / "cache.new/cache"
    assert m.blobs() == []
    assert m.start().status("a") == "partial 0/600"
    m.assert_answers("a", text(600))


class Crash(BaseException):
    pass


@pytest.fixture(params=["one filesystem", "two"])
def places(request, tmp_path, monkeypatch):
    with tempfile.TemporaryDirectory(
        dir="/dev/shm" if request.param == "two" else tmp_path
    ) as state:
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("XDG_STATE_HOME", state)
        yield shutil.copytree(FORMAT_1, tmp_path / "cache/kvfs"), Path(state, "kvfs")


def test_a_crash_at_every_step_of_the_move_loses_nothing(places, monkeypatch):
    old, new = places

    def crashing(call, calls, step):
        def counted(*arguments, **options):
            if next(calls) == step:
                raise Crash
            return call(*arguments, **options)

        return counted

    for step in itertools.count():
        calls = itertools.count()
        with monkeypatch.context() as patch:
            for name in "rename", "mkdir", "unlink", "rmdir", "sendfile", "fsync":
                patch.setattr(os, name, crashing(getattr(os, name), calls, step))
            patch.setattr(os, "sync", crashing(lambda: None, calls, step))
            try:
                survived = default_dir.carry_over()
            except Crash:
                survived = None
        assert contents(default_dir.current()) == contents(FORMAT_1)
        if step % 2 and not old.exists():  # a cleaner comes by
            for leftover in old.parent.iterdir():
                shutil.rmtree(leftover)
        with monkeypatch.context() as patch:
            patch.setattr(os, "sync", lambda: None)
            assert default_dir.carry_over() == new
        assert contents(new) == contents(FORMAT_1)
        assert (os.listdir(old.parent), os.listdir(new.parent)) == ([], ["kvfs"])
        if survived:
            break
        shutil.move(new, old)
    assert step >= 3


def test_a_move_that_cannot_be_made_changes_nothing(places):
    old, new = places
    new.mkdir()
    (new / "notes").touch()
    with pytest.raises(CannotStart, match="--cache-dir"):
        default_dir.carry_over()
    assert contents(old) == contents(FORMAT_1)


def test_a_linked_directory_stays_on_its_disk(places, tmp_path):
    old, new = places
    old.rename(tmp_path / "big disk")
    old.symlink_to("../big disk")
    assert default_dir.carry_over() == new.resolve() == tmp_path / "big disk"
    assert os.listdir(old.parent) == []
