"""Everything between the kernel and llama.cpp, in this process.

A `Program` makes the calls that the kernel would make for it.
"""

import errno
import itertools
import json
import math
import os
from contextlib import asynccontextmanager, closing
from pathlib import PurePath

import trio

from kvfs import processes
from kvfs.daemon.wiring import Wiring, wire_models
from kvfs.files.database import Database
from kvfs.files.tree import Tree
from kvfs.models.preset import Preset
from kvfs.namespace.entries.base import Directory, Setting
from kvfs.runner.rota import Rota
from kvfs.store.audit import audit
from kvfs.store.disk import Disk
from kvfs.store.store import Store
from kvfs.tasks import Tasks
from tests.support import text
from tests.support.fake_engine import FakeEngine

FLAGS = {"w": os.O_TRUNC, "x": os.O_EXCL, "a": os.O_APPEND, "r+": 0}


class File:
    def __init__(self, handle, offset):
        self.handle, self.offset = handle, offset

    def write(self, content):
        data = content.encode() if isinstance(content, str) else content
        self.handle.write(self.offset, data)
        self.offset += len(data)

    async def close(self):
        try:
            await self.handle.drain()
            await self.handle.flush()
        finally:
            self.handle.release()


class Program:
    def __init__(self, world, pid):
        self.world, self.pid = world, pid

    @property
    def caller(self):
        return processes.Caller(self.pid, os.getuid(), os.getgid())

    def exit(self):
        del self.world.processes[self.pid]

    def find(self, path):
        entry = self.world.wiring.root
        for name in PurePath(path).parts:
            entry = entry.existing(name, self.caller)
        return entry

    def place(self, path):
        return self.find(PurePath(path).parent), PurePath(path).name

    def sees(self, path):
        directory, name = self.place(path)
        return directory.lookup(name, self.caller) is not None

    async def list(self, path):
        directory = self.find(path)
        names = await directory.listing(self.caller)
        directory.end_listing(self.caller)
        return [name for name in names if directory.lookup(name, self.caller)]

    async def mkdir(self, path):
        if self.sees(path):
            raise FileExistsError(path)
        directory, name = self.place(path)
        await directory.mkdir(name, 0o755, self.caller)

    async def open(self, path, mode):
        async def attempt():
            directory, name = self.place(path)
            if mode == "r":
                return File(await self.find(path).open(os.O_RDONLY, self.caller), 0)
            flags = os.O_WRONLY | os.O_CREAT | FLAGS[mode]
            if (entry := directory.lookup(name, self.caller)) is None:
                return File((await directory.create(name, 0o644, flags, self.caller))[1], 0)
            if mode == "x":
                raise FileExistsError(path)
            size = (await entry.attributes()).size
            return File(await entry.open(flags, self.caller), size if mode == "a" else 0)

        try:
            return await attempt()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
        return await attempt()

    async def write(self, path, content, mode="w"):
        file = await self.open(path, mode)
        file.write(content)
        await file.close()

    async def read_bytes(self, path):
        file, data = await self.open(path, "r"), b""
        try:
            while piece := await file.handle.read(len(data), 2**20):
                data += piece
        finally:
            file.handle.release()
        return data

    async def read(self, path):
        return (await self.read_bytes(path)).decode()

    async def rename(self, path, new_path):
        directory, name = self.place(path)
        await directory.rename(name, *self.place(new_path), self.caller)

    async def remove(self, path):
        directory, name = self.place(path)
        await directory.remove(name, self.caller)

    async def backdate(self, path):
        await self.find(path).change(Setting(None, None, None, 0), self.caller)

    async def export(self, path):
        """A directory's files, by their paths within it."""
        files = {}
        for name in await self.list(path):
            if isinstance(self.find(f"{path}/{name}"), Directory):
                below = await self.export(f"{path}/{name}")
                files |= {f"{name}/{inner}": data for inner, data in below.items()}
            else:
                files[name] = await self.read_bytes(f"{path}/{name}")
        return files

    async def bring(self, path, files, mode="x"):
        """Write exported files in their order."""
        for name, data in files.items():
            if name.startswith("chunks/") and not self.sees(f"{path}/chunks"):
                await self.mkdir(f"{path}/chunks")
            await self.write(f"{path}/{name}", data, mode)


class World:
    def __init__(self, cache):
        self.cache, self.processes, self._pids = cache, {}, itertools.count(100)

    def program(self, name="script", *, pid=None):
        """Give pid 0 for one in another namespace."""
        if pid is None:
            pid = next(self._pids)
            self.processes[pid] = {"Tgid": pid, "Name": name, "State": "S", "Threads": 1}
        return Program(self, pid)

    async def status(self, path):
        return (await self.program().read(f"{path}/status")).splitlines()

    async def meta(self, path):
        return json.loads(await self.program().read(f"{path}/meta.json"))

    @asynccontextmanager
    async def mounted(self, *, crash=False, names=("fake",), most=1, idle=math.inf):
        with closing(Database(self.cache / "kvfs.db")) as database:
            disk = Disk(self.cache)
            self.engines = {name: FakeEngine(disk, name) for name in names}
            self.engine = self.engines[names[0]]
            self.store = store = Store(disk, 2**30)
            async with trio.open_nursery() as tasks:
                parts = [(Preset(n, e.settings), e, e) for n, e in self.engines.items()]
                self.models = wire_models(parts, store, None, Rota(tasks, most, idle), {}, tasks)
                self.runner = self.models.default.runner
                self.counts = self.runner.counts
                self.wiring = Wiring(
                    Tree(database), store, None, self.models, Tasks(tasks), None, shares_auto=False
                )
                yield self
                if not crash:
                    await self.wiring.close()
                    assert audit(store.disk, set(store.ledger.holders)).problems == []
                tasks.cancel_scope.cancel()


SOURCE, OTHER = text(600), text(500, 1)


async def prefix(program, source=SOURCE, path="a"):
    await program.mkdir(path)
    await program.write(f"{path}/options.json", '{"max_tokens": 16}')
    await program.write(f"{path}/prompt", source)


async def ask(program, question, path="a"):
    await program.write(f"{path}/ask", question)
    return await program.read(f"{path}/answer")
