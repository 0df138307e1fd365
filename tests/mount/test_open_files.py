"""Files that several handles, children and threads have open."""

import errno
import json
import os
import subprocess
from contextlib import ExitStack

import pytest

from harness import chatml, turn, wait_until
from tests.support import DENSE_AND_HYBRID, fails_with, text

MIB = 2**20


def test_a_removed_file_is_still_shared_by_its_handles(mount):
    assert mount().sh("exec 3>t 4<t; rm t; echo data >&3; exec 3>&-; cat <&4") == "data\n"


def test_a_shell_may_write_json_and_characters_in_parts(mount):
    m = mount()
    message = json.dumps([turn("user", "Grüße")], ensure_ascii=False)
    parts = r"""printf '[{"role": "user", "content": "Gr\xc3' | cat; printf '\xbcße"}]' | cat"""
    m.sh(f"mkdir a; {{ {parts}; }} > a/messages.json")
    m.sh("""{ echo '{"max_tokens":' | cat; echo '32}' | cat; } > a/options.json""")
    assert ((m / "a/messages.json").read_text(), m.status("a")) == (message, "ready")
    assert m.cold.agrees(chatml([turn("user", "Grüße"), turn("user", "Hi")]), m.ask("a", "Hi"))
    m.sh("echo '[{' | cat > a/messages.json")
    assert m.state("a").startswith("error: messages.json is not valid JSON")
    with pytest.raises(OSError):
        m.ask("a", "Hi")
    assert "Invalid argument" in m.try_sh("echo '[}' | cat > a/messages.json").stderr


def test_a_childs_close_does_not_swallow_the_error(mount):
    m = mount("tiny-dense", "-c", 512)
    m.sh("mkdir a")
    for name, content, code in (
        ("prompt", text(900), errno.EMSGSIZE),
        ("options.json", "{", errno.EINVAL),
    ):
        with fails_with(code), open(m / "a" / name, "w") as file:
            file.write(content)
            file.flush()
            subprocess.run(["true"], check=True)


@pytest.mark.parametrize("model", DENSE_AND_HYBRID)
def test_writing_the_same_text_again_in_parts_does_not_compute_it_again(mount, tmp_path, model):
    m, document = mount(model), text(4000)
    for number in range(8):
        (tmp_path / f"part{number}").write_text(document[500 * number : 500 * number + 500])
    m.write("a", document)
    assert (
        m.spent(f"for part in {tmp_path}/part*; do cat $part; done > a/prompt; cat a/status") == 0
    )
    two_steps = f"cat {tmp_path}/part[0-1] > a/prompt; cat {tmp_path}/part[2-7] >> a/prompt"
    # With checkpoints, the first step is a prefix of its own, and replays from the last before it.
    assert m.spent(two_steps) <= (1000 if model == "tiny-hybrid" else 0)
    assert m.status("a") == "ready"
    m.assert_answers("a", document)


def test_a_large_file_is_in_memory_once_and_an_append_writes_little(mount):
    def written():
        with open(f"/proc/{m.daemon.pid}/io") as counters:
            return int(dict(map(str.split, counters))["wchar:"])

    m, data = mount(), os.urandom(15 * MIB)
    (m / "large").write_bytes(data)
    before = m.memory("VmRSS")
    with ExitStack() as stack:
        readers = [stack.enter_context(open(m / "large", "rb")) for _ in range(100)]
        assert {reader.read(9) for reader in readers} == {data[:9]}
        assert m.memory("VmRSS") - before < 100 * MIB
    before = written()
    m.sh("echo one >> large; echo two >> large")
    assert written() - before < MIB
    assert (m.restart() / "large").read_bytes() == data + b"one\ntwo\n"
    m.sh("rm large")
    wait_until(lambda: (m.cache / "kvfs.db").stat().st_size < MIB)


def test_a_file_that_is_set_aside_holds_what_was_written_wherever_that_was(mount):
    m = mount()
    m.write("a", "text")
    with open(m / "a/tokens", "wb") as file:
        file.write(b"????body and more")
        file.seek(0)
        file.write(b"HEAD")
        file.truncate(8)
    m.sh("echo note >> a/status")
    assert m.sh("cat a/tokens.orig a/status.orig") == "HEADbodynote\n"


def test_the_change_time_only_goes_forward(mount):
    m = mount()
    m.sh("echo text > f")
    before = (m / "f").stat().st_ctime_ns
    m.sh("touch -d @1000 f")
    assert (after := (m / "f").stat().st_ctime_ns) > before
    assert (m.restart() / "f").stat().st_ctime_ns == after


def test_a_rewound_directory_is_listed_afresh(mount):
    m = mount()
    directory = os.open(m.path, os.O_RDONLY)
    first = os.listdir(directory)  # which rewinds it
    m.sh("touch new")
    second = os.listdir(directory)
    os.close(directory)
    assert (first, second) == ([".kvfs"], [".kvfs", "new"])
