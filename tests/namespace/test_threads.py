"""What waits for a child holds up nothing else."""

import threading

import trio

from kvfs.options import Options
from tests.support.world import World, prefix


def test_slow_grammars_leave_threads_for_files_and_for_plain_text(tmp_path):
    async def crowd():
        freed = threading.Event()
        async with World(tmp_path).mounted() as world, trio.open_nursery() as nursery:
            prompt = world.models.default.prompt
            for _ in range(60):
                nursery.start_soon(prompt, lambda prompts: freed.wait(20), Options(grammar="slow"))
            await trio.sleep(0.1)
            with trio.fail_after(10):
                await prefix(world.program(), "text")
            freed.set()

    trio.run(crowd)
