import random
import re
import sqlite3
import stat
from contextlib import closing, contextmanager

import pytest
import trio

from kvfs.files.database import Database
from kvfs.files.node import Access
from kvfs.files.tree import Tree

FILE = Access(stat.S_IFREG | 0o644, 0, 0)
MIB = 2**20


@pytest.fixture
def path(tmp_path):
    return tmp_path / "kvfs.db"


@contextmanager
def opened(path):
    """Leaves the tree as a crash would."""
    with closing(Database(path)) as database:
        yield Tree(database)


def contents(tree):
    return {name: tree.read(node) for name, node in tree.root.children.items()}


async def churn(tree, rng):
    """Each file is its own word many times over. Returns the words that have been removed."""
    files, removed = {}, set()
    for number in range(4000):
        if files and rng.random() < 0.45:
            word = rng.choice(sorted(files))
            tree.remove(files.pop(word))
            removed.add(word)
        else:
            word = f"<{number}>"
            files[word] = tree.create(tree.root, word, FILE)
            tree.write(files[word], word.encode() * rng.randint(1, 200))
        if number % 4 == 0:
            await tree.commit()
    await tree.commit()
    return removed


def test_scrubbing_wipes_the_removed_text_that_secure_delete_leaves(path):
    def words():
        return {word.decode() for word in re.findall(rb"<\d+>", path.read_bytes())}

    with opened(path) as tree:
        removed = trio.run(churn, tree, random.Random(0))
        before = contents(tree)
        assert words() & removed
        trio.run(tree.scrub)
        assert not words() & removed
        for node in tree.root.children.values():  # SQLite must not bring its cached pages back
            tree.write(node, tree.read(node))
        trio.run(tree.commit)
        assert not words() & removed
    with opened(path) as tree:
        assert contents(tree) == before


@pytest.mark.parametrize("made_to_shrink", [True, False])
def test_the_database_shrinks(path, made_to_shrink):
    Database(path).close()
    if not made_to_shrink:
        with closing(sqlite3.connect(path)) as database:
            database.executescript("PRAGMA auto_vacuum = NONE; VACUUM")
    with opened(path) as tree:
        for name in "large", "small":
            tree.write(
                tree.create(tree.root, name, FILE), b"x" * (8 * MIB if name == "large" else 9)
            )
        trio.run(tree.commit)
        tree.remove(tree.root.children["large"])
        trio.run(tree.scrub)
        assert path.stat().st_size < MIB / 8
        assert contents(tree) == {"small": b"x" * 9}


def test_any_mix_of_appends_and_rewrites_survives_a_crash_and_closes_in_one_piece(path):
    rng, expected = random.Random(0), b""
    for _ in range(12):
        with opened(path) as tree:
            node = tree.root.children.get("f") or tree.create(tree.root, "f", FILE)
            assert tree.read(node) == expected
            for _ in range(12):
                cut = rng.choice([len(expected)] * 4 + [rng.randint(0, len(expected))])
                expected = expected[:cut] + rng.randbytes(rng.choice([0, 9, MIB // 4]))
                tree.write(node, expected)
                if rng.random() < 0.5:
                    trio.run(tree.commit)
            trio.run(tree.commit)
    with opened(path) as tree:
        tree.write(tree.root.children["f"], expected := expected + b"end")
        trio.run(tree.close)
    with closing(sqlite3.connect(path)) as database:
        assert database.execute("SELECT data FROM contents").fetchall() == [(expected,)]
