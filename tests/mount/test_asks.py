import errno
import json
import os
import re
import shutil
from pathlib import Path

import pytest

from harness import wait_until
from tests.support import fails_with, text

ENDLESS = json.dumps({"max_tokens": 30000})


def start_endless(m, name=""):
    (m / "a/options.json").write_text(ENDLESS)
    (m / f"a/{name}ask").write_text("Q:")


def test_an_answer_streams_and_then_is_an_ordinary_file(mount):
    m = mount()
    m.write("a", text(300))
    (m / "a/options.json").write_text('{"max_tokens": 3000}')
    (m / "a/ask").write_text("Q:")
    with open(m / "a/answer", "rb", buffering=0) as stream:
        first = stream.read(10)
        assert m.stat("generated_tokens") < 3000
        whole = first + stream.readall()
    assert len(whole) == 3000
    assert m.last("a")["finish_reason"] == "length"
    m.restart()
    assert (m / "a/answer").read_bytes() == whole


def test_the_answer_is_pending_from_the_open_and_starts_at_the_last_close(mount):
    m = mount()
    m.write("a", text(300))
    m.ask("a", "old", max_tokens=32)
    m.sh("{ printf Q; test ! -s a/answer; /bin/echo -n :; } > a/ask")
    assert m.cold.agrees(text(300) + "Q:", (m / "a/answer").read_text())


def test_a_second_writer_to_a_running_ask_is_refused(mount):
    m = mount()
    m.write("a", text(300))
    start_endless(m)
    with fails_with(errno.EBUSY):
        (m / "a/ask").write_text("again")
    m.sh("touch a/ask a/answer")
    assert ((m / "a/ask").read_text(), m.stat("pending_asks")) == ("Q:", 1)
    (m / "a/answer").unlink()
    m.assert_answers("a", text(300))


def test_changing_the_source_fails_the_readers_and_removes_the_answer(mount):
    m = mount()
    m.write("a", text(300))
    start_endless(m)
    with open(m / "a/answer", "rb", buffering=0) as stream:
        stream.read(1)
        m.write("a", text(300, 1))
        with fails_with(errno.EIO):
            stream.readall()
    assert "answer" not in os.listdir(m / "a")
    assert m.status("a") == "ready\nask: the source changed before the answer was complete"


def test_an_unfinished_answer_is_absent_after_a_restart(mount):
    m = mount()
    m.write("a", text(300))
    m.ask("a", "old", max_tokens=4)
    start_endless(m)
    wait_until(lambda: m.stat("generated_tokens") > 10)
    m.restart()
    assert not (m / "a/answer").exists()


def test_500_named_asks_get_their_own_answers_restore_once_and_store_nothing(mount):
    m = mount()
    m.write("a", text(600))
    (m / "a/options.json").write_text('{"max_tokens": 8}')
    m.restart()
    m.sh("cd a; seq 500 | xargs -P 8 -I{} sh -c 'printf {}: > {}.ask; cat {}.answer' > /dev/null")
    assert (m.stat("restored_tokens"), m.stat("written_bytes")) == (600, 0)
    for number in range(1, 501):
        assert m.cold.agrees(f"{text(600)}{number}:", (m / f"a/{number}.answer").read_text(), 8)


def test_options_shape_the_answer(mount):
    m = mount()
    m.write("a", text(300))
    greedy = m.cold.answer(text(300) + "Q:", 16)
    assert m.ask("a", "Q:", max_tokens=16, stop=greedy[10:13]) == greedy[:10]
    assert m.last("a")["finish_reason"] == "stop"
    assert m.ask("a", "Q:", max_tokens=16, temperature=3, top_k=1) == greedy
    sampled = [m.ask("a", "Q:", max_tokens=16, temperature=3, seed=seed) for seed in (1, 1, 2)]
    assert sampled[0] == sampled[1] != sampled[2]
    assert m.ask("a", "Q:", grammar='root ::= "yes" | "no"') in ("yes", "no")
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    reply = m.ask("a", "Q:", json_schema=schema | {"additionalProperties": False})
    assert json.loads(reply) in ({"ok": True}, {"ok": False})


@pytest.mark.parametrize(
    ("schema", "valid"),
    [
        ({"type": "integer", "minimum": 1, "maximum": 5}, [1, 2, 3, 4, 5]),
        *(({"enum": [value]}, [value]) for value in ("a\nb", 'C:\\"x"', "😀")),
        ({"type": "string", "pattern": r"^\d\.$"}, None),
    ],
)
def test_a_json_schema_is_enforced(mount, schema, valid):
    m = mount()
    m.write("a", text(100))
    value = json.loads(m.ask("a", "Q:", json_schema=schema))
    assert value in valid if valid else re.fullmatch(schema["pattern"], value)


def test_a_running_answer_is_copied_whole_and_tar_sees_the_directory_at_rest(mount, tmp_path):
    m = mount()
    m.write("a", text(100))
    m.ask("a", "First", max_tokens=2000)
    (m / "a/ask").write_text("Second")
    assert Path(shutil.copy(m / "a/answer", tmp_path)).stat().st_size == 2000
    m.sh("tar cf - a | wc -c")


def test_an_answer_stops_where_the_context_ends(mount):
    m = mount("tiny-dense", "-c", 512)
    m.write("a", text(500))
    assert len(m.ask("a", "Q:")) == 10
    m.write("a", text(512))
    (m / "a/ask").write_text("Q:")
    wait_until(lambda: "> 511 maximum" in m.status("a"))


def test_pending_asks_are_limited(mount):
    m = mount()
    m.write("a", text(100))
    (m / "a/options.json").write_text(ENDLESS)
    for number in range(1024):
        (m / f"a/{number}.ask").write_text("Q:")
    with fails_with(errno.EAGAIN):
        (m / "a/extra.ask").write_text("Q:")
    assert "extra.ask: 1024 asks are pending" in m.status("a")
    assert not (m / "a/extra.ask").exists()
