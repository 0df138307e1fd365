"""A model with its context, and the one thread that may touch the context."""

import json
from collections.abc import Callable, MutableMapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import trio

from kvfs.engine.context import Context
from kvfs.engine.model import Model
from kvfs.engine.probe import probe
from kvfs.engine.settings import Layout, Mode, Settings
from kvfs.engine.weights import content_hash, identity

Result = TypeVar("Result")


class Engine:
    def __init__(self, settings: Settings, memo: MutableMapping[str, Any]) -> None:
        """`memo` keeps what is slow to find out between mounts: hashes and the probe's verdicts."""
        self.model = Model(settings)
        files = identity(self.model.files)
        if files not in memo:
            memo[files] = content_hash(self.model.files)
        shape = {"weights": memo[files], **self.model.state_settings()}
        probed = json.dumps(shape)
        if probed not in memo:
            # The child loads its own copy, and a GPU may not hold two.
            self.model.close()
            memo[probed] = probe(settings)
            self.model = Model(settings)
        self.layout = Layout(**memo[probed] | {"mode": Mode(memo[probed]["mode"])})
        self.state_settings = shape | {"mode": self.layout.mode}
        self._thread = ThreadPoolExecutor(1, "engine")
        self.context = self._thread.submit(Context, self.model, self.layout.mode).result()

    async def run(self, work: Callable[..., Result], *arguments: Any) -> Result:
        """Run a function on the engine's thread. It cannot be cancelled once it has begun."""
        done, token = trio.Event(), trio.lowlevel.current_trio_token()
        future = self._thread.submit(work, *arguments)
        future.add_done_callback(lambda _: token.run_sync_soon(done.set))
        with trio.CancelScope(shield=True):
            await done.wait()
        return future.result()

    def close(self) -> None:
        self._thread.submit(self.context.close).result()
        self._thread.shutdown()
        self.model.close()
