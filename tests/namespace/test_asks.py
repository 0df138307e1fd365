"""When an ask runs, waits, or keeps the answer that is there."""

import os

import pytest
import trio

from kvfs.errors import Busy, Failed
from tests.support import CUT
from tests.support.fake_engine import reply
from tests.support.world import OTHER, SOURCE, ask, prefix


async def put(program, path, content):
    await program.write("draft", content)
    await program.rename("draft", path)


@pytest.mark.parametrize("name", ["prompt", "options.json"])
async def test_an_ask_waits_for_as_long_as_a_rewrite_goes_on(world, name):
    await prefix(script := world.program())
    content = {"prompt": OTHER, "options.json": '{"max_tokens": 16}'}[name]
    file = await world.program().open(f"a/{name}", "w")
    await script.write("a/ask", "Q")
    for start in range(0, 9, 3):
        await trio.sleep(29)
        file.write(content[start : start + 3])
    assert await world.status("a") == [
        "ready",
        f"ask: waiting for {name} to be closed by its writer",
    ]
    file.write(content[9:])
    await file.close()
    assert await script.read("a/answer") == reply((OTHER if name == "prompt" else SOURCE) + "Q", 16)


async def test_an_ask_fails_after_30_seconds_without_a_write(world):
    await prefix(script := world.program())
    await ask(script, "Earlier")
    file, started = await world.program().open("a/prompt", "w"), trio.current_time()
    with pytest.raises(Failed):
        await ask(script, "Q")
    assert trio.current_time() - started == pytest.approx(30, abs=0.2)
    assert "ask: prompt is half written" in (await world.status("a"))[1]
    assert not script.sees("a/answer")
    await file.close()


async def test_an_appending_handle_holds_up_nothing(world):
    await prefix(script := world.program())
    file, started = await world.program().open("a/prompt", "a"), trio.current_time()
    file.write(" more")
    assert await ask(script, "Q") == reply(SOURCE + " moreQ", 16)
    assert trio.current_time() - started < 1
    await file.close()


async def test_a_file_that_is_renamed_onto_an_ask_is_answered_at_its_close(world):
    await prefix(script := world.program())
    file = await script.open("a/.new", "x")
    await script.rename("a/.new", "a/ask")
    await trio.sleep(60)
    file.write("Q")
    await file.close()
    assert await script.read("a/answer") == reply(SOURCE + "Q", 16)


@pytest.mark.parametrize("change", [None, "prompt", "options.json"])
async def test_the_same_text_put_in_place_keeps_the_answer_only_if_nothing_changed(
    unmounted, change
):
    script = unmounted.program()
    async with unmounted.mounted():
        await prefix(script)
        await ask(script, "Q")
        if change:
            await script.write(f"a/{change}", " ", "a")
    async with unmounted.mounted() as world:
        await put(script, "a/ask", "Q")
        assert await script.read("a/answer") == reply(SOURCE + " " * (change == "prompt") + "Q", 16)
        assert world.counts.generated_tokens == (16 if change else 0)
        await ask(script, "Q")
        assert world.counts.generated_tokens == (32 if change else 16)
        assert not script.sees("a/answer.orig")


@pytest.mark.parametrize("order", [("answer", "ask"), ("ask", "answer")])
async def test_a_pair_can_be_renamed_and_touched(world, order):
    await prefix(script := world.program())
    await script.write("a/options.json", '{"max_tokens": 16}')
    answer = await ask(script, "Q")
    for name in order:
        await script.rename(f"a/{name}", f"a/1.{name}")
    await (await script.open("a/1.ask", "r+")).close()
    await trio.sleep(10)
    assert await script.read("a/1.answer") == answer
    assert world.counts.generated_tokens == 16 or order[0] == "ask"
    assert await world.status("a") == ["ready", f"1.{CUT}"]


@pytest.mark.parametrize("pid", [None, 0])
async def test_a_users_own_answer_is_set_aside_once_however_often_it_is_written(world, pid):
    await prefix(script := world.program(pid=pid))
    for question in "One", "Two", "Two":
        await script.write("a/answer", "wait")
        assert await ask(script, question) == reply(SOURCE + question, 16)
    assert [name for name in await script.list("a") if "orig" in name] == ["answer.orig"]
    assert await script.read("a/answer.orig") == "wait"


async def test_an_answer_in_doubt_cannot_be_moved_away(world):
    await prefix(script := world.program())
    await script.write("a/answer", "wait")
    await script.write("a/ask", "Q")
    with pytest.raises(OSError, match="busy"):
        await world.program().rename("a/answer", "result")


async def test_an_open_ask_says_so_and_outlasts_a_placeholder_for_its_answer(world):
    await prefix(script := world.program())
    file = await script.open("a/ask", "w")
    await script.write("a/answer", "wait")
    await trio.sleep(60)
    assert await world.status("a") == ["ready", "ask: waiting for its writer to close it"]
    file.write("Q")
    await file.close()
    assert await script.read("a/answer") == reply(SOURCE + "Q", 16)


async def test_an_ask_that_is_removed_and_appended_to_afresh_is_the_one_answered(world):
    await (script := world.program()).mkdir("a")
    await script.bring("a", {"options.json": '{"max_tokens": 16}', "prompt": SOURCE, "ask": "One"})
    await script.remove("a/ask")
    await script.write("a/ask", "Two", "a")
    assert await script.read("a/answer") == reply(SOURCE + "Two", 16)


async def test_a_failure_can_be_stored_whatever_the_name(unmounted):
    script, name = unmounted.program(), os.fsdecode(b"caf\xe9")
    async with unmounted.mounted():
        await prefix(script)
        await script.mkdir(f"a/{name}.answer")
        await script.write(f"a/{name}.ask", "Q")
    async with unmounted.mounted():
        assert b"caf\xe9.answer is a directory" in await script.read_bytes("a/status")


async def test_two_writers_cannot_share_an_ask(world):
    await prefix(script := world.program())
    file = await script.open("a/ask", "w")
    with pytest.raises(Busy):
        await world.program().open("a/ask", "w")
    await file.close()


async def test_an_ask_without_a_source_says_so_and_runs_when_one_comes(unmounted):
    script = unmounted.program()
    async with unmounted.mounted():
        await prefix(script)
        await ask(script, "Earlier")
        await script.rename("a/prompt", "a/prompt.txt")
        with pytest.raises(FileNotFoundError):
            await ask(script, "Q")
    async with unmounted.mounted() as world:
        state, line = await world.status("a")
        assert state.startswith("error: there is no source") and line.startswith("ask: ")
        await script.rename("a/prompt.txt", "a/prompt")
        assert await script.read("a/answer") == reply(SOURCE + "Q", 16)


async def test_where_there_is_no_source_the_names_are_the_users(world):
    script, files = world.program(), {"answer": "A", "ask": "Q", "status": "mine", "tokens": "1\n"}
    await script.mkdir("notes")
    await script.bring("notes", files, "w")
    await trio.sleep(10)
    assert await script.export("notes") == {name: data.encode() for name, data in files.items()}


@pytest.mark.parametrize("earlier", ["generated", "the user's"])
async def test_after_a_crash_an_unanswered_ask_says_so_and_has_no_earlier_answer(
    unmounted, earlier
):
    script = unmounted.program()
    async with unmounted.mounted(crash=True):
        await prefix(script)
        await (ask(script, "Earlier") if earlier == "generated" else script.write("a/answer", "A"))
        await unmounted.program().open("a/prompt", "w")
        await script.write("a/ask", "Q")
    async with unmounted.mounted() as world:
        assert not script.sees("a/answer")
        assert script.sees("a/answer.orig") == (earlier == "the user's")
        assert "ask: kvfs stopped before it was answered: write it again" in await world.status("a")


@pytest.mark.parametrize("meanwhile", ["ask", "close", "append"])
async def test_a_crash_half_way_through_a_rewrite_leaves_the_old_text(unmounted, meanwhile):
    script = unmounted.program()
    async with unmounted.mounted(crash=True):
        await prefix(script)
        (await script.open("a/prompt", "w")).write("Half")
        if meanwhile == "close":
            await (await script.open("a/prompt", "a")).close()
        else:
            await script.write("a/ask" if meanwhile == "ask" else "a/prompt", "Q", "a")
        await trio.sleep(5)
    async with unmounted.mounted():
        assert await script.read("a/prompt") == SOURCE


async def test_truncated_text_keeps_its_chunks_for_3_seconds_and_edited_text_does_not(world):
    await prefix(script := world.program())
    whole = world.store.used_bytes
    await script.write("a/prompt", SOURCE[:100])
    await trio.sleep(2.5)
    await script.write("a/prompt", SOURCE[100:], "a")
    assert world.counts.computed_tokens == len(SOURCE)
    await script.write("a/prompt", SOURCE[:100])
    await trio.sleep(3.5)
    assert world.store.used_bytes == (await world.meta("a"))["bytes"] < whole
    await script.write("a/prompt", "Edited")
    await trio.sleep(0.01)
    assert world.store.used_bytes == (await world.meta("a"))["bytes"]
