"""state.bin: a prefix as one llama.cpp sequence file."""

import errno
import os
from contextlib import ExitStack

import trio

from kvfs.errors import KvfsError
from kvfs.prefixes.entries.base import Attributes, Handle, refusal
from kvfs.prefixes.entries.derived import Derived, Descriptor, derived_attributes, until_current
from kvfs.prefixes.prefix import Prefix
from kvfs.prefixes.prompts import Reading
from kvfs.processes import Caller
from kvfs.runner.job import Job


class StateFile(Derived):
    """Built when it is opened, in the cache directory and under the quota."""

    async def attributes(self) -> Attributes:
        size, prefix, built = 0, self.folder.prefix, self.folder.state_file
        if prefix and built and built[0] == prefix.extent:
            size = built[1]
        elif prefix:
            size = self.library.services.runner.state_file_size(prefix.record.tokens)
        return derived_attributes(self.folder, size)

    async def reader(self, caller: Caller) -> Handle:
        await until_current(self.library, self.folder, self.name, caller)
        prefix = self.folder.live_prefix
        reading = await prefix.read() if prefix else None
        if not (prefix and prefix.ready and isinstance(reading, Reading)):
            raise refusal(errno.ENODATA)
        return await self._build(prefix, reading)

    async def _build(self, prefix: Prefix, reading: Reading) -> Handle:
        services, extent = self.library.services, prefix.extent
        with ExitStack() as resources:
            with services.store.in_use(prefix.record.claim.hold.keys):
                size = services.runner.state_file_size(len(reading.chain))
                resources.enter_context(services.store.reserve(size))
                file = resources.enter_context(services.store.disk.temporary())
                job = Job(reading.chain, state_file=file.name)
                await self._run(job, resources)
            self.folder.state_file = extent, os.fstat(file.fileno()).st_size
            return Descriptor(file.fileno(), resources.pop_all())

    async def _run(self, job: Job, resources: ExitStack) -> None:
        """If the caller is interrupted, the job keeps the file until it has stopped."""
        services, ended, errors = self.library.services, trio.Event(), []
        kept = ExitStack()

        async def run() -> None:
            with kept:
                try:
                    await services.runner.run(job)
                except (KvfsError, OSError) as error:
                    errors.append(error)
                finally:
                    ended.set()

        services.spawn(run)
        try:
            await ended.wait()
        finally:
            if not ended.is_set():
                job.cancel()
                kept.push(resources.pop_all())
        if errors:
            raise errors[0]
