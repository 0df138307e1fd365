"""state.bin: a prefix as one llama.cpp sequence file."""

import errno
import os
from contextlib import ExitStack

from kvfs.models.prompts import Reading
from kvfs.names import STATE
from kvfs.namespace.entries.base import Attributes, Handle, refusal
from kvfs.namespace.entries.derived import Derived, Descriptor, Place, derived_attributes
from kvfs.processes import Caller
from kvfs.runner.job import Request
from kvfs.store.store import Store


class StateFile(Derived):
    """Built when it is opened, in the cache directory and under the quota."""

    def __init__(self, place: Place, store: Store) -> None:
        super().__init__(place, STATE)
        self._store = store

    async def attributes(self) -> Attributes:
        size, prefix, built = 0, self.folder.prefix, self.folder.state_file
        if prefix and built and built[:2] == (prefix.view, prefix.extent):
            size = built[2]
        elif prefix:
            size = prefix.view.model.runner.state_file_size(prefix.view.record.tokens)
        return derived_attributes(self.folder, size)

    async def reader(self, caller: Caller) -> Handle:
        await self.place.until_current(self.name, caller)
        view = self.folder.live_view
        if view and view.ready:
            await view.model.prepare()
        reading = await view.read() if view else None
        if not (view and view.ready and isinstance(reading, Reading)):
            raise refusal(errno.ENODATA)
        store, runner, extent = self._store, view.model.runner, view.prefix.extent
        with ExitStack() as resources, store.in_use(view.claim.keys):
            resources.enter_context(store.reserve(runner.state_file_size(len(reading.chain))))
            file = resources.enter_context(store.disk.temporary())
            job = runner.submit(Request(reading.chain, state_file=file.name, counted=False))
            try:
                await job.wait()
            finally:
                if not job.done:  # the caller was interrupted, and the job may be writing
                    job.cancel()
                    job.resources.push(resources.pop_all())
            self.folder.state_file = view, extent, os.fstat(file.fileno()).st_size
            return Descriptor(file.fileno(), resources.pop_all())
