import json
import subprocess

import httpx

from harness import turn, wait_until
from kvfs.prefixes.log import MOST_BYTES
from tests.support import text


def lines(m):
    return [json.loads(line) for line in (m / ".kvfs/log").read_text().splitlines()]


def test_all_work_has_a_line_that_quotes_no_text(mount):
    m, url = mount("tiny-dense", "-c", 512, http=True), "/v1/chat/completions"
    m.write("a", "secret " * 10, "system")
    m.ask("a", "secret", max_tokens=4)
    m.sh("echo secret > a/say; cat a/answer")
    m.settle()
    m.try_sh(f"echo {text(600)} > a/b.ask; cat a/b.answer")
    httpx.post(m.url + url, json={"messages": [turn("user", "secret")], "max_tokens": 4})
    m.settle()
    httpx.post(m.url + url, json={"messages": [turn("secret", "")]})
    httpx.post(m.url + url, headers={"origin": "https://a.example"})
    assert [(line["kind"], line["name"], line["error"]) for line in lines(m)] == [
        ("prefill", None, None),
        ("ask", "ask", None),
        ("say", "say", None),
        ("idle", None, None),
        ("ask", "b.ask", "too long"),
        ("request", None, None),
        ("idle", None, None),
        ("request", None, "bad input"),
        ("request", None, "forbidden"),
    ]
    m.sh("echo clear > .kvfs/ctl; echo Q > a/ask; cat a/answer")
    assert sum(line["computed_tokens"] for line in lines(m)) == m.stat("computed_tokens")
    assert "secret" not in (m / ".kvfs/log").read_text()
    assert len(list(m.path.glob(lines(m)[5]["prefix"]))) == 1
    assert (m / ".kvfs/log").stat().st_mode & 0o777 == 0o600


def test_it_is_bounded_and_tail_follows_it_without_a_gap_or_a_repeat(mount, tmp_path):
    m, seen = mount(), tmp_path / "seen"
    deep = "/".join(["d" * 250] * 14)
    m.write(deep, "Text")
    m.write(deep, '{"max_tokens": 1}', "options.json")
    command = ["tail", "-n", "+1", "-s", "0.05", "-f", m / ".kvfs/log"]
    with seen.open("w") as out, subprocess.Popen(command, stdout=out, stderr=out) as tail:
        try:
            wait_until(lambda: seen.stat().st_size)
            for number in range(300):
                m.ask(deep, "Q", f"{number}.")
            wait_until(lambda: '"299.ask"' in seen.read_text())
        finally:
            tail.kill()
    names = [json.loads(line)["name"] for line in seen.read_text().splitlines()]
    assert names == [None, *(f"{number}.ask" for number in range(300))]
    assert MOST_BYTES // 2 < (m / ".kvfs/log").stat().st_size <= MOST_BYTES < seen.stat().st_size
    assert lines(m)[-1]["name"] == "299.ask"
