"""A test here is an async function that takes `world`, and runs on a clock that jumps when idle."""

import inspect

import pytest
import trio
from trio.testing import MockClock

from kvfs import processes
from tests.support.world import World


@pytest.fixture
def unmounted(tmp_path, monkeypatch, caplog):
    """For a test that mounts more than once."""

    async def in_this_thread(work, *arguments, **options):
        """Or the clock would jump while a thread works."""
        await trio.lowlevel.checkpoint()
        return work(*arguments)

    world = World(tmp_path)
    monkeypatch.setattr(trio.to_thread, "run_sync", in_this_thread)
    monkeypatch.setattr(processes, "_status", lambda pid: world.processes.get(pid, {}))
    yield world
    assert caplog.get_records("call") == []


@pytest.fixture
def world(unmounted):
    return unmounted


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    test = pyfuncitem.obj
    if not inspect.iscoroutinefunction(test):
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}

    async def run():
        with trio.fail_after(3600):
            if "world" not in arguments:
                return await test(**arguments)
            async with arguments["world"].mounted():
                return await test(**arguments)

    trio.run(run, clock=MockClock(autojump_threshold=0))
    return True
