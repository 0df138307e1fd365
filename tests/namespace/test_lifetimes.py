"""Work that is cancelled, or outlives what it was for."""

import pytest
import trio

from kvfs.errors import Stopped
from kvfs.prefixes.registry import LINGER_SECONDS
from kvfs.runner.claim import Claim
from kvfs.runner.job import Request
from kvfs.store.keys import Chain
from kvfs.tasks import Tasks
from kvfs.tokens import as_tokens
from tests.support import text
from tests.support.world import OTHER, prefix


async def test_a_job_that_waits_for_room_ends_when_it_is_cancelled(world):
    def submit(seed):
        chain = Chain(world.engine.fingerprint, as_tokens(text(20_000, seed).encode()))
        request = Request(chain, Claim(world.store), strict=True)
        world.runner.stake_out(request)
        return world.runner.submit(request)

    first = submit(0)
    await trio.sleep(5)
    world.store.set_quota(sum(first.required.values()) + 1000)
    await trio.sleep(12)
    jobs = [first, second := submit(1)]
    while not second.storage_error:
        await trio.sleep(0.1)
    await trio.sleep(0.3)
    second.cancel()
    with pytest.raises(Stopped):
        await second.wait()
    assert not first.done
    await first.wait()
    for job in jobs:
        job.claim.release()


async def test_a_discarded_prefix_leaves_its_successors_record_alone(unmounted):
    async with unmounted.mounted() as world:
        await prefix(script := world.program())
        old = script.find("a/status").folder.prefix
        await script.remove("a/prompt")
        await trio.sleep(2 * LINGER_SECONDS)
        await script.write("a/prompt", OTHER)
        old.save()  # as its prefill does when it ends
    async with unmounted.mounted() as world:
        assert await world.status("a") == ["ready"]


async def test_housekeeping_goes_on_after_it_has_failed(caplog):
    rounds = []

    async def chore():
        await trio.sleep(1)
        rounds.append(trio.current_time())
        if len(rounds) == 1:
            raise ZeroDivisionError

    async with trio.open_nursery() as nursery:
        Tasks(nursery).repeat(chore)
        await trio.sleep(3.5)
        nursery.cancel_scope.cancel()
    assert len(rounds) == 3
    assert [record.exc_info[0] for record in caplog.records] == [ZeroDivisionError]
