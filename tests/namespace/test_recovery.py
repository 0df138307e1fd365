"""Who pays when the engine fails."""

import pytest
import trio

from kvfs.errors import Failed
from tests.support.fake_engine import reply
from tests.support.world import SOURCE, prefix


async def test_only_the_ask_that_fails_the_engine_alone_fails_and_no_blob_is_blamed(world, caplog):
    await prefix(script := world.program())
    worker, stored = world.engine.worker, world.store.used_bytes

    def fail_beside_poison(spans):
        if any(b"poison" in worker.cells[span.sequence] for span in spans):
            raise Failed("out of memory")

    worker.before_decode, questions = fail_beside_poison, ["one", "poison", "two", "three", "four"]
    for question in questions:
        await script.write(f"a/{question}.ask", question)
    with pytest.raises(Failed, match="failed twice on this request: out of memory"):
        await script.read("a/poison.answer")
    for question in set(questions) - {"poison"}:
        assert await script.read(f"a/{question}.answer") == reply(SOURCE + question, 16)
    assert (world.engine.starts, world.store.used_bytes) == (3, stored)
    assert world.store.counts.corrupt_chunks == 0
    caplog.clear()


async def test_many_who_share_an_opening_are_planned_for_once_each(world, monkeypatch):
    seating, plans = world.runner._scheduler.seating, []
    monkeypatch.setattr(
        seating, "plan", lambda task, plan=seating.plan: plans.append(task) or plan(task)
    )
    async with trio.open_nursery() as nursery:
        for number in range(128):
            nursery.start_soon(prefix, world.program(), f"{SOURCE * 30} {number:03}", str(number))
    assert world.counts.computed_tokens < 30 * len(SOURCE) + 128 * 5
    assert len(plans) < 4 * 128
