import errno
import json

import pytest

from harness import chatml, disk_bytes, turn, wait_until
from tests.support import CUT, fails_with, text

HELLO = [turn("user", "Hello")]
BAD_SOURCES = [
    ("prompt", text(3000).encode(), errno.EMSGSIZE, "3000 tokens > 2048 maximum"),
    ("prompt", text(2000).encode(), errno.EDQUOT, "the state needs 2.0M"),
    ("prompt", b"caf\xe9", errno.EINVAL, "not UTF-8 (at byte 3)"),
    ("system", "hello".encode("utf-16"), errno.EINVAL, "not UTF-8"),
    ("system", "hello".encode("utf-16-le"), errno.EINVAL, "not UTF-8 text (byte 1 is NUL)"),
    ("messages.json", b'[{"role": "user",]', errno.EINVAL, "not valid JSON"),
    ("messages.json", b"[" * 5000, errno.EINVAL, "recursion limit"),
    ("messages.json", b'["\\ud800"]', errno.EINVAL, "not valid JSON"),
    ("messages.json", b'[{"role": "wizard"}]', errno.EINVAL, "messages.0.role"),
    ("messages.json", b"[]", errno.EINVAL, "at least one message"),
    *(
        ("messages.json", json.dumps(value).encode(), errno.EINVAL, cause)
        for value, cause in [
            ({"messages": HELLO, "system": "Be brief"}, "system: unknown key"),
            ({"messages": HELLO, "max_tokens": 3}, "max_tokens: unknown key"),
            ({"messages": HELLO, "tools": [{"function": {"name": "f"}}]}, "no place for them"),
            ([{"role": "user", "parts": [{"text": "Hi"}]}], "does not read parts"),
            ([{"role": "user", "text": "Hi"}], "does not read text"),
            ([{"role": "user", "body": "Hi"}], "messages.0: give the text as content"),
        ]
    ),
]


def test_a_bad_source_gets_an_errno_and_a_cause_keeps_its_text_and_answers_nothing(mount):
    m = mount("tiny-dense", "-c", 2048, "--quota", "1M")
    m.write("bystander", text(300, 1))
    for number, (source, data, code, cause) in enumerate(BAD_SOURCES):
        prefix = m / str(number)
        m.write(prefix, json.dumps([turn("user", "an older text")]), source)
        with fails_with(code):
            (prefix / source).write_bytes(data)
        (prefix / "ask").write_text("Q:")
        with pytest.raises(OSError):
            (prefix / "answer").read_text()
        assert m.status(prefix).splitlines()[1].startswith("ask: "), cause
    assert m.stat("evicted_chunks") == 0
    m.restart()
    for number, (source, data, _, cause) in enumerate(BAD_SOURCES):
        assert (m / str(number) / source).read_bytes() == data
        assert m.status(str(number)).startswith("error: ")
        assert cause in m.status(str(number))
    m.set_quota("10M")
    m.assert_answers("1", text(2000))


def test_a_second_source_is_refused(mount):
    m = mount()
    m.write("a", "first")
    m.sh("echo second > a/draft")
    with fails_with(errno.EEXIST):
        (m / "a/system").write_text("second")
    with fails_with(errno.EEXIST):
        (m / "a/draft").rename(m / "a/system")
    assert m.status("a") == "ready\nsystem: a prefix has one source: remove prompt first"
    assert (m / "a/draft").read_text() == "second\n"
    m.sh("mv a/prompt a/system")
    answer = m.ask("a", "Hi", max_tokens=32)
    assert m.cold.agrees(chatml([turn("system", "first"), turn("user", "Hi")]), answer)


def test_bad_options_are_named_and_fail_asks(mount):
    m = mount()
    m.expected_log = "error parsing grammar"  # from llama.cpp
    m.write("a", "text")
    for options, cause in [('{"max_token": 3}', "max_token: unknown key"), ("{", "not valid JSON")]:
        with fails_with(errno.EINVAL):
            (m / "a/options.json").write_text(options)
        assert cause in m.status("a")
    for options, cause in [
        ({"grammar": "root ::= ("}, "ask: grammar is not valid"),
        ({"grammar": "root ::= root 'a'"}, "ask: grammar is not valid"),
        ({"json_schema": {"$ref": "#/nowhere"}}, "ask: json_schema cannot be used"),
        ({"logit_bias": {"9999": 1}}, "no token 9999"),
    ]:
        with pytest.raises(OSError):
            m.ask("a", "Q:", **options)
        assert cause in m.status("a")
    m.assert_answers("a", "text")
    assert m.status("a") == f"ready\n{CUT}"


def test_null_is_absent_and_a_saved_request_is_a_source(mount):
    m = mount()
    saved = {"model": "any", "stream": True, "seed": None, "messages": [HELLO[0] | {"id": 7}]}
    m.write("a", json.dumps(saved), "messages.json")
    answer = m.ask("a", "Hi", max_tokens=32, temperature=None, stop=None)
    assert m.cold.agrees(chatml([*HELLO, turn("user", "Hi")]), answer)


def test_quotas_are_read_as_people_write_them_and_the_shell_sees_a_bad_one(mount):
    m = mount()
    for written in "8 GiB\n", "8g", "\ufeff8G\r\n", "8192MB", "8589934592":
        m.set_quota(written)
        assert (m / ".kvfs/quota").read_text() == "8589934592\n"
    for written in "lots", "-1", "1,5G":
        assert "Invalid argument" in m.try_sh(f"echo {written} > .kvfs/quota").stderr
        assert f"'{written}' is not a size" in m.status(".kvfs")
        assert m.stat("quota_bytes") == 8 * 2**30


def test_files_as_people_save_them(mount):
    m, body = mount(), "Grüße, 世界, привет\r\nno final newline"
    m.write("a", "\ufeff" + body)
    assert (m / "a/prompt").read_bytes().startswith(b"\xef\xbb\xbf")
    (m / "a/options.json").write_bytes(b'\xef\xbb\xbf{\r\n "max_tokens": 32\r\n}\r\n')
    assert m.cold.agrees(body + "¿Qué?", m.ask("a", "\ufeff¿Qué?", "é ü."))
    messages = json.dumps([turn("user", body)], indent=1, ensure_ascii=False)
    m.write("b", "\ufeff" + messages.replace("\n", "\r\n"), "messages.json")
    answer = m.ask("b", "Hi", max_tokens=32)
    assert m.cold.agrees(chatml([turn("user", body), turn("user", "Hi")]), answer)


def test_an_endless_pipe_fills_neither_memory_nor_the_disk(mount):
    m = mount()
    m.sh("mkdir a")
    before = m.memory()
    for name in "prompt", "notes":
        assert "File too large" in m.try_sh(f"yes | head -c 10G > a/{name}", timeout=30).stderr
        assert "File too large" in m.try_sh(f"truncate -s 10G a/{name}").stderr
        assert f"{name}: a file may hold at most 16.0M" in m.status("a")
    assert m.status("a").startswith("error: prompt is too long")
    assert m.memory() - before < 200 * 2**20
    assert (m.cache / "kvfs.db").stat().st_size < 40 * 2**20
    wait_until(lambda: disk_bytes(m.cache) == 0)
