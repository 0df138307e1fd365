"""When models are loaded and unloaded."""

import json
import random

import pytest
import trio

from kvfs.errors import CannotStart, Failed
from kvfs.runner.rota import LEAST_GRACE_SECONDS, LEAST_TURN_SECONDS
from tests.support import text
from tests.support.fake_engine import reply
from tests.support.world import SOURCE, ask

NAMES = "a", "b", "c"


async def set_up(world, **options):
    """A prefix for each model, named after it."""
    script = world.program()
    for name in world.engines:
        await script.mkdir(name)
        fields = {"model": name, "max_tokens": 16} | options
        await script.write(f"{name}/options.json", json.dumps(fields))
        await script.write(f"{name}/prompt", SOURCE)
    return script


def loaded(world):
    return [name for name, engine in world.engines.items() if engine.is_alive]


def starts(world):
    return sum(engine.starts for engine in world.engines.values())


async def test_the_least_recently_used_leaves_first(unmounted):
    async with unmounted.mounted(names=NAMES, most=2) as world:
        script = await set_up(world)
        assert loaded(world) == ["b", "c"]
        await ask(script, "?", "b")
        await ask(script, "?", "a")
        assert loaded(world) == ["a", "b"]


async def test_an_idle_model_leaves_before_a_busy_one(unmounted):
    async with unmounted.mounted(names=NAMES, most=2) as world:
        script = await set_up(world)
        await script.write("b/options.json", '{"model": "b", "max_tokens": 5000}')
        await script.write("b/ask", "long")
        await trio.sleep(0.5)
        await ask(script, "?", "c")
        await ask(script, "?", "a")
        assert loaded(world) == ["a", "b"]
        assert await script.read("b/answer") == reply(SOURCE + "long", 5000)


async def test_a_running_answer_is_never_cut_off(unmounted):
    async with unmounted.mounted(names=NAMES[:2], idle=1) as world:
        script = await set_up(world, max_tokens=9000)
        await script.write("b/ask", "long")
        await trio.sleep(0.5)
        await script.write("a/ask", "next")
        await script.write(".kvfs/ctl", "sleep")
        assert (world.engines["b"].starts, "b" in loaded(world)) == (1, False)
        assert await script.read("b/answer") == reply(SOURCE + "long", 9000)
        assert await script.read("a/answer") == reply(SOURCE + "next", 9000)


async def test_interleaved_asks_cost_one_load_for_each_model(unmounted):
    async with unmounted.mounted(names=NAMES) as world:
        script, before = await set_up(world), starts(world)
        for number in range(90):
            await script.write(f"{NAMES[number % 3]}/{number}.ask", str(number))
        for number in range(90):
            answer = await script.read(f"{NAMES[number % 3]}/{number}.answer")
            assert answer == reply(f"{SOURCE}{number}", 16)
        assert starts(world) - before <= 3


@pytest.mark.parametrize("most", [1, 2])
@pytest.mark.parametrize("load_seconds", [0.01, 0.75])
async def test_callers_who_never_pause_neither_thrash_nor_starve(unmounted, load_seconds, most):
    async with unmounted.mounted(names=NAMES, most=most) as world:
        await set_up(world)
        turn, waits, rng = max(LEAST_TURN_SECONDS, 4 * load_seconds), [], random.Random(0)
        for engine in world.engines.values():
            engine.load_seconds = load_seconds
        before, end = starts(world), trio.current_time() + 7 * turn

        async def caller(name, number):
            script = world.program()
            while (asked := trio.current_time()) < end:
                await script.write(f"{name}/{number}.ask", question := str(rng.random()))
                assert await script.read(f"{name}/{number}.answer") == reply(SOURCE + question, 16)
                assert len(loaded(world)) <= most
                waits.append(trio.current_time() - asked)
                await trio.sleep(rng.random() * LEAST_GRACE_SECONDS / 2)

        async with trio.open_nursery() as nursery:
            for number, name in enumerate([*NAMES, "a", "a"]):
                nursery.start_soon(caller, name, number)
        assert starts(world) - before <= most * (7 + len(NAMES))
        assert max(waits) < len(NAMES) * (turn + 2 * load_seconds)


async def test_an_idle_model_sleeps_and_its_state_is_restored(unmounted):
    async with unmounted.mounted(names=["a"], idle=60) as world:
        script = await set_up(world)
        await trio.sleep(59)
        await script.export("a")
        assert loaded(world) == ["a"]
        await trio.sleep(2)
        assert loaded(world) == []
        assert await ask(script, "?") == reply(SOURCE + "?", 16)
        assert world.counts.computed_tokens == len(SOURCE) + 1


async def test_a_model_that_cannot_load_fails_only_its_own_asks(unmounted):
    async with unmounted.mounted(names=NAMES[:2]) as world:
        script = await set_up(world)
        world.engines["a"].fault = CannotStart("no memory")
        for name in "a", "b":
            await script.write(f"{name}/ask", "?")
        with pytest.raises(Failed, match="no memory"):
            await script.read("a/answer")
        assert await script.read("b/answer") == reply(SOURCE + "?", 16)
        world.engines["a"].fault = None
        assert await ask(script, "?") == reply(SOURCE + "?", 16)


async def test_an_ask_that_is_removed_while_it_waits_loads_nothing(unmounted):
    async with unmounted.mounted(names=NAMES[:2]) as world:
        script = await set_up(world, max_tokens=5000)
        for name in "b", "a":
            await script.write(f"{name}/ask", "?")
            await trio.sleep(0.05)
        await script.remove("a/answer")
        await script.read("b/answer")
        await trio.sleep(10)
        assert loaded(world) == ["b"]


async def test_a_prefill_waits_for_room_that_another_model_is_using(unmounted):
    async with unmounted.mounted(names=NAMES[:2], most=2) as world:
        await set_up(world)
        world.store.set_quota(200_000)  # for one of these
        async with trio.open_nursery() as nursery:
            for name in world.engines:
                nursery.start_soon(world.program().write, f"{name}/prompt", text(30_000, 3))
        assert ["ready"] in [await world.status(name) for name in world.engines]
