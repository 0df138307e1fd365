import os
import random
import shutil
import tarfile
from contextlib import contextmanager

import pytest

from harness import wait_until
from tests.support import CONTAINED, CUT, DENSE_AND_HYBRID, flip_byte, needs_root, text

DOCUMENT = text(1300)


def fill(m):
    """Two prefixes that share most of their chunks, one with asks and answers."""
    m.write("set/a", DOCUMENT)
    m.write("set/b", DOCUMENT + " and more")
    for name in "", "zeta.":
        m.ask("set/a", "Q:", name, max_tokens=32)


def idle(m):
    m.settle()
    return m.stat("computed_tokens"), m.stat("generated_tokens")


@pytest.mark.parametrize("model", DENSE_AND_HYBRID)
def test_forks_compute_nothing_store_nothing_and_are_independent(mount, model):
    m = mount(model)
    fill(m)
    m.restart()
    m.set_quota(m.stat("used_bytes"))
    m.sh("cp -r set/a r; cp -a set/a a; cp -al set/a al; cp -a set whole")
    shutil.copytree(m / "set/a", m / "tree")
    assert (m.stat("written_bytes"), m.stat("evicted_chunks")) == (0, 0)
    forks = "r", "a", "al", "whole/a", "tree"
    for fork in forks:
        assert m.state(fork) == "ready"
        assert m.chunks(fork) == m.chunks("set/a")
        assert sorted(os.listdir(m / fork)) == sorted(os.listdir(m / "set/a"))
        assert (m / fork / "zeta.answer").read_text() == (m / "set/a/zeta.answer").read_text()
    m.set_quota("1G")
    for fork in forks:
        with open(m / fork / "prompt", "a") as source:
            source.write(fork)
        m.assert_answers(fork, DOCUMENT + fork)
    assert (m / "set/a/prompt").read_text() == DOCUMENT


@pytest.mark.parametrize("tool", ["cp -r set/a f", "cp -a set/a f", "cp -al set/a f", "copytree"])
def test_a_fork_starts_no_work_and_outlives_its_original(mount, tool):
    m = mount("tiny-hybrid")
    fill(m)
    m.restart()
    shutil.copytree(m / "set/a", m / "f") if tool == "copytree" else m.sh(tool)
    m.sh("rm -r set")
    assert idle(m) == (0, 0)
    m.restart()
    assert m.state("f") == "ready"


TRIPS = {
    "cp": ("cp -r set {out}/", "cp -r {out}/set ."),
    "mv": ("mv set {out}/", "mv {out}/set ."),
    "tar": ("tar cf {out}/set.tar set", "tar xf {out}/set.tar"),
    "tar twice": ("tar cSf {out}/set.tar set", "tar xf {out}/set.tar; tar xf {out}/set.tar"),
    "rsync": ("rsync -a set {out}/", "rsync -a {out}/set .; rsync -a {out}/set ."),
    "rsync in place": ("rsync -a set {out}/", "rsync -a --inplace {out}/set ."),
    "rclone": ("cp -r set {out}/", "rclone -q --config '' copy {out}/set set"),
    "rsync all": ("rsync -aH ./ {out}/", "rsync -aH {out}/ ./; rsync -aH {out}/ ./"),
}


@pytest.mark.parametrize(
    ("model", "trip"),  # a hybrid has both kinds of blob
    [*(("tiny-hybrid", trip) for trip in TRIPS), ("tiny-dense", "cp"), ("tiny-dense", "rsync")],
)
def test_an_export_imports_with_no_token_computed(mount, tmp_path, model, trip):
    origin, target, out = mount(model), mount(model), tmp_path / "out"
    out.mkdir()
    fill(origin)
    used, answer = origin.stat("used_bytes"), (origin / "set/a/answer").read_text()
    origin.sh(TRIPS[trip][0].format(out=out))
    target.sh(TRIPS[trip][1].format(out=out))
    assert [target.state(f"set/{name}") for name in "ab"] == ["ready", "ready"]
    assert idle(target) == (0, 0)
    assert target.stat("used_bytes") == used
    assert (target / "set/a/answer").read_text() == answer
    assert not list(target.path.glob("**/*.orig"))
    target.restart()
    target.assert_answers("set/b", DOCUMENT + " and more")
    assert target.stat("computed_tokens") <= 4 + len("Q:")


@pytest.fixture
def exported(mount, tmp_path):
    def export(model="tiny-dense", *options):
        m = mount(model, *options)
        fill(m)
        m.sh(f"cp -r set/a {(out := tmp_path / m.path.parent.name / 'a')}")
        return out

    return export


@pytest.mark.parametrize("model", DENSE_AND_HYBRID)
def test_the_order_of_the_files_does_not_matter(mount, exported, tmp_path, model):
    export, m = exported(model), mount(model)
    for seed in range(8):
        files = sorted(path for path in export.rglob("*") if path.is_file())
        random.Random(seed).shuffle(files)
        with tarfile.open(tmp_path / "shuffled.tar", "w") as archive:
            for path in files:
                archive.add(path, path.relative_to(export.parent))
        m.sh(f"tar xf {tmp_path}/shuffled.tar")
        assert m.state("a") == "ready"
        assert idle(m) == (0, 0)
        m.sh("rm -r a")
        assert m.stat("used_bytes") == 0


@needs_root
def test_without_pids_forks_and_most_imports_still_compute_nothing(mount, exported):
    export, m = exported(), mount(command=CONTAINED)
    m.sh(f"rsync -a {export}/ a; mkdir b; tar -cC {export} --sort=name . | tar -xC b")
    m.sh("cp -r a c; cp -al a d")
    assert idle(m) == (0, 0)
    for name in "abcd":
        assert sorted(os.listdir(m / name)) == sorted(os.listdir(export))


def test_copytree_imports_in_any_order(mount, exported, monkeypatch):
    export, m, scandir = exported(), mount(), os.scandir

    @contextmanager
    def shuffled(path):
        with scandir(path) as entries:
            entries = sorted(entries, key=lambda entry: entry.name)
        random.Random(seed).shuffle(entries)
        yield sorted(entries, key=lambda entry: entry.name != first)

    for seed, first in enumerate(2 * sorted(os.listdir(export))):  # noqa: B007
        with monkeypatch.context() as patch:
            patch.setattr(os, "scandir", shuffled)
            shutil.copytree(export, m / "a")
        assert m.meta("a")["cached_tokens"] == len(DOCUMENT)
        assert sorted(os.listdir(m / "a")) == sorted(os.listdir(export))
        assert (m / "a/answer").read_text() == (export / "answer").read_text()
        m.sh("rm -r a")
    assert m.stat("generated_tokens") == 0


def test_chunks_copied_in_by_hand_wait_for_their_source(mount, exported):
    export, m = exported("tiny-hybrid"), mount("tiny-hybrid")
    m.sh(f"mkdir -p a/chunks; cp {export}/chunks/* a/chunks; sleep 0.3; cp {export}/prompt a")
    assert (m.state("a"), idle(m)) == ("ready", (0, 0))


@pytest.mark.parametrize("tool", ["cp -r {} .", "rsync -a {} .", "tar c -C {}/.. docs | tar x"])
def test_a_copied_tree_of_sources_is_prefilled(mount, tmp_path, tool):
    m = mount()
    for number in range(3):
        (tmp_path / f"docs/{number}").mkdir(parents=True)
        (tmp_path / f"docs/{number}/prompt").write_text(text(400, number))
    m.sh(tool.format(tmp_path / "docs"))
    assert [m.meta(f"docs/{number}")["cached_tokens"] for number in range(3)] == [400] * 3


def test_bad_chunks_are_refused_with_their_cause_and_the_prefix_still_answers(mount, exported):
    export, m = exported(), mount()
    foreign = exported("tiny-dense", "--cache-type-k", "q8_0")
    m.write("other", text(1300, 1))
    chunks = export / "chunks"
    os.truncate(chunks / "000000.kv", 5000)
    flip_byte(chunks / "000001.kv", -1)
    shutil.copy(chunks / "000005.kv", chunks / "000002.kv")
    shutil.copy(foreign / "chunks/000003.kv", chunks)
    shutil.copy(m / "other/chunks/000004.kv", chunks)
    (chunks / "000009.kv").write_text("not a blob at all, but long enough to have a preamble")
    assert m.spent(f"cp -r {export} a") == 5 * 256
    assert sorted(m.status("a").splitlines()) == [
        CUT,
        "chunks/000000.kv: refused: truncated: 5000 bytes instead of "
        + str((m / "a/chunks/000000.kv").stat().st_size),
        "chunks/000001.kv: refused: damaged: its checksum does not match",
        "chunks/000002.kv: refused: misnamed: it holds 000005.kv",
        "chunks/000003.kv: refused: foreign: cache_type_k is q8_0 there and f16 here",
        "chunks/000004.kv: refused: it is the state of another text",
        "chunks/000009.kv: refused: damaged, or not a kvfs blob",
        "ready",
        f"zeta.{CUT}",
    ]
    assert (m / "a/chunks.000009.kv.orig").read_text().startswith("not a blob")
    assert "not permitted" in m.try_sh("echo notes > a/chunks/000000.kv").stderr
    m.assert_answers("a", DOCUMENT)


def test_an_import_keeps_to_the_quota(mount, exported):
    export, m = exported(), mount("tiny-dense", "--quota", "600K")
    m.sh(f"cp -r {export} a")
    wait_until(lambda: m.status("a").startswith("error: the state needs"))
    assert m.stat("used_bytes") <= 600 * 1024


def test_a_script_that_writes_and_renames_is_no_copier(mount):
    m = mount()
    (m / "a").mkdir()
    for name, content in (
        ("options.json", '{"max_tokens": 32}'),
        ("prompt", DOCUMENT),
        ("ask", "Q:"),
    ):
        with open(m / "a/.new", "x") as draft:
            draft.write(content)
        (m / "a/.new").replace(m / "a" / name)
    assert m.cold.agrees(DOCUMENT + "Q:", (m / "a/answer").read_text())


EDITS = {
    "vim": "vim -u NONE -n -Es -c 'set nofixeol backupcopy=no wb | s/@/#/ | wq' a/prompt",
    "vim in place": "vim -u NONE -Es -c 'set nofixeol backupcopy=yes wb | s/@/#/ | wq' a/prompt",
    "sed": "sed -i s/@/#/ a/prompt",
    "tee": "new=$(tr @ '#' < a/prompt); printf %s \"$new\" | tee a/prompt > /dev/null",
    "rename": "tr @ '#' < a/prompt > a/new; mv a/new a/prompt",
    "remove": "tr @ '#' < a/prompt > a/new; rm a/prompt; cat a/new > a/prompt",
}


@pytest.mark.parametrize("tool", EDITS)
def test_an_edit_recomputes_only_from_the_edit(mount, tool):
    m = mount()
    m.write("a", DOCUMENT + "@" + "x" * 99)
    m.restart()
    assert m.spent(EDITS[tool]) == 100
    m.assert_answers("a", DOCUMENT + "#" + "x" * 99)
    wait_until(lambda: m.stat("used_bytes") == m.meta("a")["bytes"])


@pytest.mark.parametrize(
    "tool", ["rsync -a {}/ a/", "cp -r {}/* a/", "tar -C {} -c --sort=name . | tar -C a -x"]
)
def test_copying_over_another_prefix_brings_its_answers_too(mount, exported, tool):
    export, m = exported(), mount()
    m.write("a", text(1200, 1))
    m.ask("a", "Old:", max_tokens=32)
    os.utime(m / "a/answer", (0, 0))  # rsync skips a file of the same size and second
    assert m.spent(tool.format(export), "generated_tokens") == 0
    assert (m / "a/answer").read_text() == (export / "answer").read_text()
    assert (m.state("a"), list(m.path.glob("a/*.orig"))) == ("ready", [])
    m.assert_answers("a", DOCUMENT)


def test_a_wrong_size_in_an_imported_chunk_evicts_nothing(mount, exported):
    export, m = exported(), mount("tiny-dense", "--quota", "8M")
    m.write("bystander", text(2000, 1))
    flip_byte(export / "chunks/000001.kv", 22)  # adds about 5 MB to the payload's length
    m.sh(f"cp -r {export} a")
    m.settle()
    assert "000001.kv: refused: truncated" in m.status("a")
    assert m.stat("evicted_chunks") == 0
