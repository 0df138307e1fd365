"""What a copy may put off, skip and drop."""

import itertools
import json
import random
from contextlib import suppress

import pytest
import trio

from tests.support import CUT
from tests.support.fake_engine import reply
from tests.support.world import OTHER, SOURCE, ask, prefix

OUTDATED = "ask: its answer is from an earlier text, source or options"


async def exported(world, *, stale=False, listed=True):
    """A prefix with an answer, of which nothing is left in the mount."""
    await prefix(script := world.program(), OTHER if stale else SOURCE, "origin")
    await ask(script, "Q", "origin")
    await script.write("origin/prompt", SOURCE)
    files = await script.export("origin")
    for name in files:
        await script.remove(f"origin/{name}")
    await script.remove("origin")
    await trio.sleep(5)
    if not listed:  # as kvfs 0.1.0 wrote it
        meta = json.loads(files["meta.json"])
        files["meta.json"] = json.dumps(
            {k: v for k, v in meta.items() if k not in ("inputs", "answers")}
        ).encode()
    world.counts.computed_tokens = world.counts.generated_tokens = 0
    return files


def shuffled(files, seed):
    return dict(random.Random(seed).sample(sorted(files.items()), len(files)))


def only(files, *names):
    return {name: files[name] for name in names}


@pytest.mark.parametrize("stale", [False, True], ids=["current", "stale"])
@pytest.mark.parametrize("listed", [True, False], ids=["receipts", "format 1"])
@pytest.mark.parametrize("name", ["cp", "tar"])
async def test_a_proven_copy_in_any_order_starts_nothing_and_leaves_nothing(
    world, name, listed, stale
):
    files = await exported(world, stale=stale, listed=listed)
    for seed in range(12):
        await (copier := world.program(name)).mkdir(path := str(seed))
        await copier.bring(path, shuffled(files, seed))
        copier.exit()
        await trio.sleep(5)
        copy = await world.program().export(path)
        assert (copy.keys(), copy["answer"]) == (files.keys(), files["answer"])
    assert (world.counts.computed_tokens, world.counts.generated_tokens) == (0, 0)


@pytest.mark.parametrize("listed", [True, False], ids=["receipts", "format 1"])
async def test_a_stall_anywhere_loses_no_answer(world, listed):
    files = await exported(world, stale=True, listed=listed)
    for seed, count in itertools.product(range(6), range(1, len(files))):
        order, path = list(shuffled(files, seed)), f"{seed} {count}"
        await (tar := world.program("tar")).mkdir(path)
        await tar.bring(path, only(files, *order[:count]))
        await trio.sleep(3.5)
        for name in order[count:]:
            with suppress(FileNotFoundError):  # as tar does with a name that is in its way
                await tar.remove(f"{path}/{name}")
            await tar.bring(path, only(files, name))
        tar.exit()
        await trio.sleep(5)
        copy, before = await world.program().export(path), set(order[:count])
        # With a source and no evidence, an ask has to run. The answer that came is then set aside.
        evidence = "meta.json" in before or (not listed and any("chunks" in n for n in before))
        early = {"prompt", "ask", "answer"} <= before and not evidence
        assert (
            copy["answer.orig" if early and "answer.orig" in copy else "answer"] == files["answer"]
        ), (order, count)


@pytest.mark.parametrize(
    "order", [*itertools.permutations(["prompt", "ask", "answer"])], ids=" ".join
)
async def test_without_evidence_the_ask_runs_and_the_answer_that_came_is_kept(world, order):
    files = await exported(world, stale=True)
    await (cp := world.program("cp")).mkdir("a")
    await cp.bring("a", only(files, "options.json", *order))
    assert await (user := world.program()).read("a/answer") == reply(SOURCE + "Q", 16)
    assert await user.read_bytes("a/answer.orig") == files["answer"]


@pytest.mark.parametrize("pid", [None, 0])
@pytest.mark.parametrize("left_out", [None, "ask"])
@pytest.mark.parametrize("mode", ["w", "x"])
async def test_a_copiers_own_next_ask_is_answered(world, pid, left_out, mode):
    files = await exported(world)
    files.pop(left_out, None)
    await (script := world.program(pid=pid)).mkdir("a")
    await script.bring("a", files, mode)
    assert await ask(script, "New") == reply(SOURCE + "New", 16)
    assert not script.sees("a/answer.orig")


@pytest.mark.parametrize("pid", [None, 0])
async def test_a_finished_copy_does_not_lend_a_stale_answer_to_the_same_question(world, pid):
    files = await exported(world, stale=True)
    del files["ask"]
    await (script := world.program(pid=pid)).mkdir("a")
    await script.bring("a", files, "w")
    await script.backdate("a")
    assert await ask(script, "Q") == reply(SOURCE + "Q", 16)


@pytest.mark.parametrize("stale", [False, True])
async def test_a_kept_answer_still_says_that_it_was_cut_or_is_outdated(world, stale):
    files = await exported(world, stale=stale)
    await (cp := world.program("cp")).mkdir("a")
    await cp.bring("a", files)
    assert await world.status("a") == ["ready", CUT, *[OUTDATED] * stale]


@pytest.mark.parametrize("edited", ["prompt", "options.json"])
async def test_an_edited_copy_is_asked_again_and_its_answer_set_aside(world, edited):
    files = await exported(world)
    for seed in range(6):
        await (script := world.program()).mkdir(path := str(seed))
        await script.bring(path, shuffled(files | {edited: files[edited] + b" "}, seed))
        assert await script.read(f"{path}/answer") == reply(
            SOURCE + " " * (edited == "prompt") + "Q", 16
        )
        assert await script.read_bytes(f"{path}/answer.orig") == files["answer"]


async def test_an_ask_long_after_a_copy_without_receipts_is_no_part_of_it(world):
    files = await exported(world, listed=False)
    del files["ask"]
    await (anyone := world.program(pid=0)).mkdir("a")
    await anyone.bring("a", files, "w")
    await trio.sleep(5)
    assert await ask(anyone, "New") == reply(SOURCE + "New", 16)


async def test_a_later_copy_proves_nothing_about_an_earlier_file(world):
    files = await exported(world)
    await prefix(script := world.program())
    await script.write("a/status", "ready\n")
    await trio.sleep(5)
    await world.program("cp").bring("a", only(files, "meta.json"), "w")
    assert await script.read("a/status.orig") == "ready\n"


async def test_a_hidden_answer_appears_within_2_seconds_though_its_writer_goes_on_elsewhere(world):
    await (script := world.program()).mkdir("a")
    await script.bring("a", {"options.json": '{"max_tokens": 16}', "prompt": SOURCE, "ask": "Q"})
    assert not script.sees("a/answer")
    assert (await world.status("a"))[1] == "ask: waiting for the copy to end"
    for number in range(19):
        await script.write(f"log{number}", "busy")
        await trio.sleep(0.104)
    assert script.sees("a/status")
    assert await script.read("a/answer") == reply(SOURCE + "Q", 16)


async def test_pid_0_is_never_kept_waiting_without_evidence(world):
    await (anyone := world.program(pid=0)).mkdir("a")
    await anyone.bring("a", {"options.json": '{"max_tokens": 16}', "prompt": SOURCE})
    assert world.counts.computed_tokens == len(SOURCE)
    await anyone.write("a/ask", "Q", "x")
    assert await anyone.read("a/answer") == reply(SOURCE + "Q", 16)


async def test_a_copy_lasts_while_its_copier_is_busy_in_a_directory_inside_it(world):
    files = await exported(world)
    await (cp := world.program("cp")).mkdir("a")
    await cp.write("a/prompt", SOURCE + " and more", "x")
    await cp.mkdir("a/inner")
    for name in files:
        await cp.bring("a/inner", only(files, name))
        await trio.sleep(1)
    assert not cp.sees("a/status")
    assert world.counts.computed_tokens == 0


@pytest.mark.parametrize(
    ("name", "own"),
    [
        ("status", "error: mine\n"),
        ("status", "ready\nfor review\n"),
        ("tokens", "100\n101\n"),
        ("meta.json", '{"tokens": 600, "cached_tokens": 600, "bytes": 1}'),
    ],
)
@pytest.mark.parametrize("when", ["in it", "after it"])
async def test_a_proven_copy_drops_only_the_reports_that_kvfs_wrote(world, name, own, when):
    files = await exported(world)
    await (script := world.program()).mkdir("a")
    await script.bring("a", files | ({name: own} if when == "in it" else {}))
    if when == "after it":
        await script.write(f"a/{name}", own)
    await trio.sleep(5)
    assert await script.read(f"a/{name}.orig") == own
