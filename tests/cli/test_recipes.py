import json
import re
from pathlib import Path

import httpx
import pytest

from harness import chatml, model_path, turn
from tests.support import snapshot, templates, text
from tests.support.dialects import call, exactly

PAGE = (Path(__file__).parents[2] / "docs/recipes.md").read_text()
TALK, FOLDER, BATCH, TOOLS, MODELS, CLEAR, MOVE, ERASE = re.findall(
    r"```sh\n(.*?)```", PAGE, re.DOTALL
)
SECRET = "sk-live-4242"


@pytest.fixture
def m(mount, tmp_path):
    """`follow` runs a recipe as it would be pasted: with no `set -e`, and from the home."""
    (models := tmp_path / "models").mkdir()
    (models / "large.gguf").symlink_to(model_path("tiny-dense"))
    options = templates.option(tmp_path, templates.HERMES)
    m = mount("tiny-hybrid", "-c", 2048, "--models-dir", models, *options, http=True)
    m.home = tmp_path / "home"
    m.env["HOME"] = str(m.home)

    def follow(recipe, files=None):
        for name, content in (files or {}).items():
            (m.home / name).parent.mkdir(parents=True, exist_ok=True)
            (m.home / name).write_text(content)
        return m.try_sh("cd ~; exec < /dev/null; " + recipe.replace("/mnt/kvfs", str(m.path)))

    m.home.mkdir()
    m.follow = follow
    return m


def test_talking_another_model_clearing_and_moving(m, mount, tmp_path):
    done = m.follow(TALK, {"handbook.txt": text(900)})
    asked = [turn("system", text(900)), turn("user", "How many days of leave do I get?\n")]
    assert m.cold.agrees(chatml(asked), done.stdout[:60], 60)
    assert len(json.loads((m / "branch/messages.json").read_text())) == 4
    assert m.follow(MODELS).stdout in ("yes\n", "no\n")
    assert m.spent(lambda: m.follow(CLEAR).check_returncode()) > 900
    other = mount("tiny-hybrid", *templates.option(tmp_path, templates.HERMES))
    assert m.follow(MOVE.replace("/mnt/other", str(other.path))).stdout == "ready\n"
    other.settle()
    assert (other.state("branch"), other.stat("computed_tokens")) == ("ready", 0)
    (m.home / "handbook.txt").unlink()
    done = m.follow(TALK)
    assert (done.stdout, done.returncode) == ("", 1)


def test_a_folder_and_a_filter(m):
    done = m.follow(FOLDER, {"notes/a.md": text(300), "old.txt": "a\n", "new.txt": "b\n"})
    assert (done.returncode, done.stderr, done.stdout in ("yes\n", "no\n")) == (0, "", True)


def test_a_batch_labels_any_name_and_fails_with_an_item(m):
    def labels():
        rows = (line.split("\t") for line in (m.home / "labels.tsv").read_text().splitlines())
        return {name: (label, float(confidence)) for name, label, confidence in rows}

    names = ["0", "1", "it's", "-n", 'a "b" $c']
    done = m.follow(BATCH, {f"tickets/{name}": text(40, n) for n, name in enumerate(names)})
    assert (done.returncode, done.stderr, labels().keys()) == (0, "", set(names))
    assert all(
        one in ("bug", "feature", "question") and 0.33 < p <= 1 for one, p in labels().values()
    )
    done = m.follow(BATCH, {"tickets/0": text(3000)})
    assert done.returncode != 0 and "too long" in done.stderr
    assert labels().keys() == set(names) - {"0"}


def test_a_tool_loop(m):
    """The model calls until `date`, which stands in for the tool, has it stop."""
    m.write("clock", json.dumps({"grammar": exactly(call("now"))}), "options.json")
    tool = """date() { echo '{"choices": ["Noon."]}' > options.json; echo 12:00; }\n"""
    assert m.follow(tool + TOOLS).stdout == "Noon."
    messages = json.loads((m / "clock/messages.json").read_text())["messages"]
    assert [one["content"] for one in messages] == ["What time is it?", "", "12:00", "Noon."]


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
