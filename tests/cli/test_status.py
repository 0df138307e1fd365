import random
import re
import threading

from harness import wait_until
from kvfs.cli.sharing import sharing_tree
from kvfs.cli.status import tree_rows
from tests.support import kvfs, text


def test_status_draws_sharing_quota_hits_and_progress(mount):
    m = mount("tiny-mla")
    m.write("old", text(300, 5))
    m.model = "tiny-dense"
    m.restart()
    m.write("docs/a", text(1024))
    m.write("docs/[red]b", text(1280))
    m.sh("touch docs/a/pin")
    writer = threading.Thread(target=m.write, args=("long", text(14000, 1)))
    writer.start()
    wait_until(lambda: m.stat("computed_tokens") > 2000)
    lines = [" ".join(line.split()) for line in kvfs("status", m.path).stdout.splitlines()]
    writer.join()
    shared = lines.index("shared by 2 1.0M")
    assert lines[shared + 1 : shared + 3] == [
        "├─ docs/[red]b 1,280 260.4K ready",
        "└─ docs/a 1,024 0B ready, pinned",
    ]
    assert any(line.startswith("long ━") and line.endswith("/14,000") for line in lines)
    assert (
        lines[0].startswith("Model tiny-dense: ") and "loaded, default, context 32,768" in lines[0]
    )
    assert re.fullmatch(r"tiny-mla: [\d.]+K, left behind", lines[1])
    assert any(line.startswith("Hits") and "1,024 tokens reused" in line for line in lines)


def random_prefixes(rng, count):
    for number in range(count):
        path = "".join(rng.choices("abc", k=rng.randint(0, 9)))
        blobs = [(path[: end + 1], "kv", 10) for end in range(len(path))]
        summary = {"path": str(number), "state": "ready", "pinned": False, "tokens": 1}
        yield summary | {"used": rng.random(), "blobs": blobs}


def test_the_tree_counts_each_byte_once_and_fits_any_height():
    rng = random.Random(0)
    for count in 1, 3, 40, 3000:
        prefixes = list(random_prefixes(rng, count))
        tree = sharing_tree(prefixes)
        blobs = {key for prefix in prefixes for key, _, _ in prefix["blobs"]}
        assert sum(branch.total for branch in tree) == 10 * len(blobs)
        assert sum(branch.count for branch in tree) == count
        for height in range(1, 40):
            assert 0 < len(list(tree_rows(tree, height))) <= height
        named = [row for row in tree_rows(tree, None) if row[1]]
        assert len(named) == count


def test_a_thousand_forks_of_forks_make_one_ladder():
    def fork(number):
        shared = [(f"shared {chunk}", "kv", 10) for chunk in range(number + 1)]
        return {"used": number, "blobs": [*shared, (f"own {number}", "kv", 1)]}

    (branch,) = sharing_tree([fork(number) for number in range(1000)])
    for number in range(999):
        assert (branch.size, branch.count) == (10, 1000 - number)
        branch, leaf = branch.children
        assert (leaf.size, leaf.prefix["used"]) == (1, number)
    assert branch.size == 11


def test_status_works_from_inside_a_prefix(mount):
    m = mount()
    m.write("docs/a", text(100))
    assert "docs/a" in m.sh("cd docs/a; kvfs status .")
