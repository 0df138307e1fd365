"""What waits for a child holds up nothing else."""

import threading
from functools import partial

import trio

from kvfs.models.model import Model
from kvfs.options import Options
from kvfs.store.disk import Disk
from tests.support.fake_engine import FakeEngine


def test_slow_grammars_leave_threads_for_files_and_for_plain_text(tmp_path):
    async def crowd():
        model, freed = Model(FakeEngine(Disk(tmp_path)), None, None), threading.Event()
        slow = partial(model.prompt, lambda prompts: freed.wait(20), Options(grammar="slow"))
        async with trio.open_nursery() as nursery:
            for _ in range(60):
                nursery.start_soon(slow)
            await trio.sleep(0.1)
            with trio.fail_after(10):
                await model.prompt(lambda prompts: prompts.source("prompt", b"text"))
                await trio.to_thread.run_sync(freed.set)

    trio.run(crowd)
