import re
from pathlib import Path

from harness import chatml, turn
from tests.support import snapshot, text

PAGE = (Path(__file__).parents[2] / "docs/recipes.md").read_text()


def test_every_recipe_runs_and_does_what_it_says(mount, tmp_path):
    m, other, home = mount("tiny-hybrid"), mount("tiny-hybrid"), tmp_path / "home"
    files = {"handbook.txt": text(900), "prompts/agent.txt": text(400, 1)}
    files |= {f"tickets/{number}": text(40, number) for number in range(12)}
    for name, content in files.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(content)
    m.write("leaky one", text(300) + " sk-live-4242")
    m.env["HOME"] = str(home)
    blocks = re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)
    answer, _, _, moved, _ = (
        m.sh(block.replace("/mnt/kvfs", str(m.path)).replace("/mnt/other", str(other.path)))
        for block in blocks
    )

    asked = [turn("system", text(900)), turn("user", "How many days of leave do I get?\n")]
    assert m.cold.agrees(chatml(asked), answer, 60)
    labels = dict(line.split("\t") for line in (home / "labels.tsv").read_text().splitlines())
    assert len(labels) == 12 and set(labels.values()) <= {"bug", "feature", "question"}
    assert m.status("warm/agent") == other.status("warm/agent") == "ready"
    assert (moved, other.stat("computed_tokens")) == ("ready\n", 0)
    assert not (m / "leaky one").exists()
    assert not any(b"sk-live" in data for data in snapshot(m.cache).values())
