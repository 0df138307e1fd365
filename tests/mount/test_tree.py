import errno
import mmap
import os

import pytest

from harness import wait_until
from tests.support import fails_with, text


def test_shared_chunks_are_hard_links_that_du_counts_once(mount):
    m = mount()
    m.write("a", text(1024))
    m.write("group/b", text(1280))
    first, second = (m / "a/chunks/000003.kv").stat(), (m / "group/b/chunks/000003.kv").stat()
    assert (first.st_ino, first.st_nlink) == (second.st_ino, 2)
    assert (m / "group/b/chunks/000004.kv").stat().st_nlink == 1
    assert int(m.sh("du -sbc a/chunks group/b/chunks").split()[-2]) == m.stat("used_bytes")


def test_deleting_frees_what_is_not_shared_and_then_everything(mount):
    m = mount()
    m.write("a", text(1024))
    shared = m.stat("used_bytes")
    m.write("b", text(2000))
    m.write("c", text(500, 1))
    m.sh("rm -r b; rm -r c/*")
    assert (m.stat("used_bytes"), m.status("a")) == (shared, "ready")
    m.sh("find a c -delete")
    assert m.stat("used_bytes") == 0
    assert m.blobs() == []
    assert os.listdir(m.path) == [".kvfs"]


def test_removing_the_source_prunes_the_prefix(mount):
    m = mount()
    m.write("a", text(600))
    m.sh("echo mine > a/notes; rm a/prompt")
    assert os.listdir(m / "a") == ["notes"]
    wait_until(lambda: m.stat("used_bytes") == 0)
    assert not (m / "a/status").exists()


def test_df_shows_the_quota(mount):
    m = mount("tiny-dense", "--quota", "8M")
    m.write("a", text(1000))
    size, used = map(int, m.sh("df -B1 --output=size,used .").split()[-2:])
    assert size == 8 * 2**20
    assert 0 <= used - m.stat("used_bytes") < 4096


def test_moving_keeps_the_state_and_moving_a_source_in_prefills(mount):
    m = mount()
    m.write("a", text(600))
    assert m.spent("mkdir -p x/y; mv a x/y/b; mkdir c; mv x/y/b/prompt c/") == 0
    m.assert_answers("c", text(600))
    m.sh(f"printf '{text(700)}' > c/next; mv c/next c/prompt")
    assert len((m / "c/tokens").read_text().split()) == 700  # waits, so is never stale
    assert m.state("c") == "ready"


def test_ordinary_files_behave_and_survive_a_restart(mount):
    m, name = mount(), "résumé 日本語 [1] *.txt"
    m.sh(f"mkdir -p 'd ir/system'; cd 'd ir'; echo one > '{name}'; echo two >> '{name}'")
    m.sh(f"cd 'd ir'; chmod 600 '{name}'; touch -d @1000 '{name}'; ln -s '{name}' link")
    m.sh(f"cd 'd ir'; ln '{name}' copy; echo three >> copy; echo raw > $'\\xff'")
    m.restart()
    file = m / "d ir" / name
    assert (file.read_text(), file.stat().st_mode & 0o777, file.stat().st_mtime) == (
        "one\ntwo\n",
        0o600,
        1000,
    )
    assert (m / "d ir/link").read_text() == "one\ntwo\n"
    assert (m / "d ir/copy").read_text() == "one\ntwo\nthree\n"
    assert m.sh("cat 'd ir'/$'\\xff'") == "raw\n"
    with file.open() as removed:
        file.unlink()
        assert removed.read() == "one\ntwo\n"
    with fails_with(errno.ENOTEMPTY):
        (m / "d ir").rmdir()
    with fails_with(errno.ENAMETOOLONG):
        (m / ("n" * 256)).touch()
    with fails_with(errno.EPERM):
        (m / ".kvfs").rename(m / "elsewhere")


@pytest.mark.parametrize(
    "way",
    [
        "mv {} a",
        "rsync -a {}/ a",
        "mkdir a; cp {}/[mst]* {}/prompt a",
        "mkdir {}/chunks; mv {} a",
        "mkdir -p a/chunks; rmdir a/chunks; cp {}/[mst]* {}/prompt a",
    ],
)
def test_a_users_files_with_reserved_names_are_set_aside(mount, tmp_path, way):
    m, files = mount(), {"status": "error: mine\n", "tokens": "100\n101\n", "meta.json": "{}"}
    (tmp_path / "own").mkdir()
    for name, content in (files | {"prompt": "hello"}).items():
        (tmp_path / "own" / name).write_text(content)
    m.sh(way.replace("{}", str(tmp_path / "own")))
    m.sh("cat a/meta.json; echo later > notes; mv notes a/status")
    assert m.restart().status("a") == "ready"
    assert {name: (m / f"a/{name}.orig").read_text() for name in files} == files
    assert (m / "a/status.orig.orig").read_text() == "later\n"


def test_a_file_that_is_put_in_the_control_directory_is_kept_or_refused(mount):
    m = mount()
    for name in "status", "stats.json", "model.json":
        m.sh(f"echo {name} > notes; mv notes .kvfs/{name}")
        assert (m / f".kvfs/{name}.orig").read_text() == f"{name}\n"
    assert m.try_sh("echo mine > notes; mv notes .kvfs/quota").returncode != 0
    assert (m / "notes").read_text() == "mine\n"


def test_files_can_be_mapped_and_take_any_time(mount):
    m = mount()
    m.sh("echo text > f; touch -d 2400-01-01 f; echo after > g")
    with open(m.restart() / "f") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        assert data[:] == b"text\n"
    assert (m / "f").stat().st_mtime_ns == 2**63 - 1


def test_a_source_that_is_removed_and_written_again_is_read_afresh(mount):
    m = mount("tiny-mla")
    m.write("a", text(600))
    m.model = "tiny-dense"
    m.restart().sh("rm a/prompt; cat a/status")
    m.write("a", text(600))
    assert m.meta("a")["cached_tokens"] == 600


def test_deleting_a_prefix_leaves_none_of_its_text_or_tokens_for_any_model(mount):
    m, secret = mount(), "the-vault-code-is-7741"
    m.write("keep", text(300))
    m.write(secret, text(300) + secret)
    m.ask(secret, secret, max_tokens=4)
    m.model = "tiny-hybrid"
    m.restart()
    m.sh(f"touch {secret}/prompt")
    forms = secret.encode(), secret.encode("utf-32-le")

    def traces():
        files = [path.read_bytes() for path in m.cache.rglob("*") if path.is_file()]
        return [any(form in data for data in files) for form in forms]

    assert traces() == [True, True]
    m.sh(f"rm -r {secret}")
    assert traces() == [False, False]
    assert m.cache.stat().st_mode & 0o777 == 0o700


def test_another_model_shows_the_same_files_uncached_and_leaves_the_first_ones_state(mount):
    m = mount()
    m.write("a", text(600))
    m.write("edited", text(600, 1))
    m.model = "tiny-mla"
    m.restart()
    assert ((m / "a/prompt").read_text(), m.status("a")) == (text(600), "partial 0/600")
    m.sh("printf more >> a/prompt; echo other > edited/prompt")
    m.model = "tiny-dense"
    m.restart()
    assert m.spent("touch a/prompt") == 4
    m.assert_answers("a", text(600) + "more")
    assert m.spent(lambda: m.write("again", text(600, 1))) == 600  # erased text is erased for all
