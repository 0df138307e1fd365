import re
from pathlib import Path

import httpx
import pytest

from harness import chatml, turn
from tests.support import snapshot, text

PAGE = (Path(__file__).parents[2] / "docs/recipes.md").read_text()
ASK, BATCH, MAKE, CRON, MOVE, ERASE = re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)
SECRET = "sk-live-4242"


@pytest.fixture
def m(mount, tmp_path):
    """`follow` runs a recipe as it would be pasted: with no `set -e`, and from the home."""
    m = mount("tiny-hybrid", "-c", 2048, http=True)
    m.home = tmp_path / "home"
    m.env["HOME"] = str(m.home)

    def follow(recipe, files=None):
        for name, content in (files or {}).items():
            (m.home / name).parent.mkdir(parents=True, exist_ok=True)
            (m.home / name).write_text(content)
        return m.try_sh("cd ~; " + recipe.replace("/mnt/kvfs", str(m.path)))

    m.home.mkdir()
    m.follow = follow
    return m


def test_asking_and_moving(m, mount):
    done = m.follow(ASK, {"handbook.txt": text(900)})
    asked = [turn("system", text(900)), turn("user", "How many days of leave do I get?\n")]
    assert m.cold.agrees(chatml(asked), done.stdout, 60)
    assert m.follow(MAKE, {"prompts/agent.txt": text(400, 1)}).returncode == 0
    other = mount("tiny-hybrid")
    assert m.follow(MOVE.replace("/mnt/other", str(other.path))).stdout == "ready\n"
    other.settle()
    assert (other.status("warm/agent"), other.stat("computed_tokens")) == ("ready", 0)
    (m.home / "handbook.txt").unlink()
    done = m.follow(ASK)
    assert (done.stdout, done.returncode) == ("", 1)


def test_a_batch_labels_any_name_and_fails_with_an_item(m):
    def labels():
        return dict(line.split("\t") for line in (m.home / "labels.tsv").read_text().splitlines())

    names = [*map(str, range(9)), "it's", "-n", 'a "b" $c']
    done = m.follow(BATCH, {f"tickets/{name}": text(40, n) for n, name in enumerate(names)})
    assert (done.returncode, done.stderr, labels().keys()) == (0, "", set(names))
    assert set(labels().values()) <= {"bug", "feature", "question"}
    assert m.follow(BATCH, {"tickets/0": text(3000)}).returncode != 0
    assert labels().keys() == set(names) - {"0"}
    assert "0.ask: prompt is too long" in m.status("triage")


def test_make_follows_an_edit_that_cron_has_touched_and_fails_with_a_prefill(m):
    assert m.follow(MAKE, {"prompts/agent.txt": text(400), "Makefile": "mine"}).returncode == 0
    assert m.follow(CRON, {"prompts/agent.txt": text(400, 1)}).returncode == 0
    assert m.follow(MAKE).returncode == 0
    assert (m / "warm/agent/system").read_text() == text(400, 1)
    assert m.spent(lambda: m.follow(MAKE)) == 0
    assert m.follow(MAKE, {"prompts/agent.txt": text(3000)}).returncode != 0
    assert m.follow(MAKE).returncode != 0
    assert (m.home / "Makefile").read_text() == "mine"


def test_erasing_takes_only_what_holds_the_secret(m):
    m.write("work/leaky one", f"{text(300)} {SECRET}")
    m.write("work/clean", text(300, 1))
    m.ask("work/clean", f"Is {SECRET} safe?", max_tokens=4)
    m.sh(f"cd work; echo {SECRET} | tee TODO.txt tokens ../top; echo keep > 'leaky one/notes'")
    request = {"messages": [turn("user", SECRET)], "max_tokens": 4}
    httpx.post(f"{m.url}/v1/chat/completions", json=request).raise_for_status()
    m.settle()
    done = m.follow(ERASE)
    assert (done.returncode, done.stderr) == (0, "")
    for form in SECRET.encode(), SECRET.encode("utf-32-le"):
        assert not any(form in data for data in snapshot(m.cache).values())
    assert m.state("work/clean") == "ready"
    assert (m / "work/leaky one/notes").read_text() == "keep\n"
