"""`kvfs ask` and `kvfs warm`, as a shell runs them."""

import json
import os
import pty
import signal
import subprocess
from contextlib import contextmanager

import pytest

from harness import BIN, chatml, turn, wait_until
from tests.support import text

SYSTEM = turn("system", text(500))
PLAIN = {"chunks", "meta.json", "status", "system", "tokens"}


@pytest.fixture
def m(mount):
    m = mount("tiny-dense")
    m.write("a", SYSTEM["content"], "system")
    return m


@contextmanager
def running(m, *arguments, **streams):
    command = ["env", "--default-signal=INT", BIN / "kvfs", *arguments]
    with subprocess.Popen(command, cwd=m.path, stdin=subprocess.DEVNULL, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


def test_ask_is_a_filter_with_an_exit_status(m):
    prompt = chatml([SYSTEM, turn("user", "Review this.\n\nA diff\n")])
    done = m.try_sh("echo 'A diff' | kvfs ask a 'Review this.' --max-tokens 32")
    assert m.cold.agrees(prompt, done.stdout[:-1])
    assert (done.returncode, done.stderr) == (1, "Error: its answer was cut short by max_tokens\n")
    answer = json.loads(m.sh("echo Item | kvfs ask a --choices 'up, down' --format json"))
    assert answer["choices"].keys() == {"up", "down"}
    for script, cause in [
        ("kvfs ask a Q --temperature -1", "temperature"),
        ("kvfs ask a Q --choices a,a", "repeated"),
        ("kvfs ask a Q -m other", "no model 'other'"),
        (r"printf '\xff' | kvfs ask a", "not UTF-8"),
        ("yes | head -c 40000 | kvfs ask a", "too long"),
        ("yes | head -c 17M | kvfs ask a", "at most"),
        ("kvfs ask a Q --choices a --grammar b <&-", "not both"),
        ("kvfs ask nowhere Q", "no source"),
        ("kvfs ask /usr Q", "not in a kvfs mount"),
    ]:
        done = m.try_sh(f"exec < /dev/null; {script}")
        assert (done.returncode, done.stdout, cause in done.stderr) == (1, "", True), done.stderr
    assert (set(os.listdir(m / "a")), m.status("a")) == (PLAIN, "ready")
    m.sh("seq 3 | xargs -P 3 -n 1 kvfs ask a --say --choices yes")
    assert len(json.loads((m / "a/messages.json").read_text())) == 6
    assert set(os.listdir(m / "a")) == PLAIN | {"messages.json"}


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGPIPE])
def test_a_signal_or_a_closed_pipe_stops_ask_and_leaves_nothing(m, stop):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with running(m, "ask", "a", "Q", "--say", "--max-tokens", "30000", **pipes) as process:
        assert process.stdout.read(5)
        process.stdout.close() if stop == signal.SIGPIPE else process.send_signal(stop)
        assert (process.wait(20), process.stderr.read()) == (-stop, b"")
    m.settle()
    assert set(os.listdir(m / "a")) == PLAIN and m.stat("generated_tokens") < 30000


def test_progress_is_drawn_on_a_terminal_and_ctrl_c_stops_a_warm(m, tmp_path):
    (tmp_path / "long.txt").write_text(text(30000))
    ours, theirs = pty.openpty()
    with running(m, "warm", "b", tmp_path / "long.txt", stderr=theirs) as process:
        drawn = b""
        while b"prefilling" not in drawn:
            drawn += os.read(ours, 100)
        process.send_signal(signal.SIGINT)
        assert process.wait(20) == -signal.SIGINT
    os.close(ours), os.close(theirs)
    m.settle()
    assert m.state("b").startswith("partial")


def test_warm_reads_a_folders_text_and_an_edit_made_again_computes_only_that_file(m, tmp_path):
    (notes := tmp_path / "notes").mkdir()
    for number in range(200):
        (notes / f"{number}.txt").write_text(text(20, number))
    m.sh(f"""cd {notes}; git init -q; printf '.env\\nbuild/\\n' > .gitignore; mkdir build sub
        echo KEY | tee .env build/x ../outside; ln -s ../outside link; mkfifo pipe
        printf 'a\\0b' > picture; printf 'caf\\xe9' > latin
        printf '\\xef\\xbb\\xbfné\\r\\n' > sub/é""")
    done = m.try_sh(f"kvfs warm w {notes}")
    skipped = {line.split(": ")[0].rpartition("/")[2] for line in done.stderr.splitlines()}
    assert (done.returncode, skipped) == (0, {".env", "build", "link", "pipe", "picture", "latin"})
    source = (m / "w/system").read_bytes().decode()
    assert '<file name="sub/é">\nné\r\n</file>' in source and "KEY" not in source
    assert (source.count("<file "), m.status("w")) == (202, "ready")
    warm = f"kvfs warm w {notes} 2> /dev/null"
    assert m.spent(f"touch {notes}/1*.txt; {warm}") == 0
    m.sh(f"echo Once >> {notes}/150.txt; {warm}")
    assert m.spent(f"sed -i s/^/Twice/ {notes}/150.txt; {warm}") < 100
    source = (m / "w/system").read_bytes()
    for name in "gone", "picture":
        done = m.try_sh(f"kvfs warm w {notes}/1.txt {notes}/{name}")
        assert (done.returncode, name in done.stderr) == (1, True)
    assert (m / "w/system").read_bytes() == source
    (notes / "long").write_text(text(40000))
    before, done = m.stat("computed_tokens"), m.try_sh(f"kvfs warm w {notes}")
    assert done.returncode == 1 and "too long" in done.stderr and "notes/long" in done.stderr
    assert ((m / "w/system").read_bytes(), m.status("w")) == (source, "ready")
    assert m.stat("computed_tokens") == before
    m.sh(f"cd {notes}; rm long; chmod 600 1.txt; echo KEY > sub/.env; ln -s $PWD/sub ../linked")
    m.sh(f"{warm}; kvfs warm linked {tmp_path}/linked 2> /dev/null")
    assert (m / "w/system").stat().st_mode & 0o777 == 0o600
    assert "KEY" not in (m / "linked/system").read_text()
    assert "the prefix itself" in m.try_sh("kvfs warm w w").stderr
    m.write("p", "Mine")
    assert "one source" in m.try_sh(f"kvfs warm p {notes}/1.txt").stderr


def test_warm_without_files_recomputes_what_is_missing_and_changes_no_time(m):
    m.write("group/b", text(600, 1))
    times = m.sh("stat -c %y a/system group/b/prompt; echo clear > .kvfs/ctl")
    m.sh("kvfs warm .")
    assert [m.status("a"), m.status("group/b")] == ["ready"] * 2
    assert m.sh("stat -c %y a/system group/b/prompt") == times
    m.try_sh("mkdir bad; echo { > bad/messages.json; echo clear > .kvfs/ctl")
    done = m.try_sh("kvfs warm .")
    assert (done.returncode, "not valid JSON" in done.stderr, m.status("group/b")) == (
        1,
        True,
        "ready",
    )


def test_watching_follows_edits_new_folders_and_files_that_vanish(m, tmp_path):
    def until(words, there=True):
        source = m / "w/system"
        wait_until(lambda: source.exists() and (words in source.read_text()) == there)

    m.sh(f"cd {tmp_path}; mkdir notes; echo One > notes/a; echo Two > b")
    arguments = "warm", "w", tmp_path / "notes", tmp_path / "b", "--watch"
    with running(m, *arguments, stderr=subprocess.PIPE) as process:
        until("Two")
        for script, *expected in [
            ("sed -i s/Two/Three/ b", "Three"),
            ("mkdir -p notes/x/y; echo Four > notes/x/y/c", "Four"),
            ("echo Five >> notes/x/y/c", "Five"),
            ("rm -r notes/x/y; mkdir notes/x/y; echo Seven > notes/x/y/c", "Seven"),
            ("sleep 0.5; echo Eight > notes/x/y/c", "Eight"),
            ("rm b", "Three", False),
            ("mkdir far; echo Six > far/b; ln -s far/b b", "Six"),
            ("sleep 0.5; echo Nine > far/b", "Nine"),
        ]:
            m.sh(f"cd {tmp_path}; {script}")
            until(*expected)
        process.terminate()
        assert b"skipped" in process.communicate(timeout=20)[1]
