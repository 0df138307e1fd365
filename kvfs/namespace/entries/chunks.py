"""A prefix's chunks directory, where blobs are listed, pruned, linked and copied in."""

import errno
import os
import stat
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from kvfs.files.node import Access
from kvfs.models.models import Models
from kvfs.names import CHUNKS, blob_name
from kvfs.namespace.copying import TOOLS, Act
from kvfs.namespace.entries.base import (
    Attributes,
    Directory,
    Entry,
    Handle,
    Numbering,
    Setting,
    refusal,
    writes,
)
from kvfs.namespace.entries.derived import (
    Derived,
    Descriptor,
    Overwriter,
    Place,
    derived_attributes,
    derived_inode,
)
from kvfs.namespace.intake import Arrival, Intake
from kvfs.processes import Caller
from kvfs.store.blob import starts_like_a_blob
from kvfs.store.index import Blob
from kvfs.store.store import Store

_ACCESS = Access.own(stat.S_IFREG | 0o644)


class ChunkFile(Entry):
    """One inode, in every prefix that holds the blob."""

    def __init__(self, store: Store, blob: Blob) -> None:
        self.store = store
        self.blob = blob
        self.inode = Numbering.CHUNK.inode(blob.serial)

    async def attributes(self) -> Attributes:
        holders = self.store.ledger.holders.get(self.blob.key, ())
        # Counting thousands of holders exactly would make listing a shared chunk slow.
        many = len(holders) > 64
        links = len(holders) if many else sum(hold.owner is not None for hold in holders)
        blob = self.blob
        return Attributes(
            _ACCESS, blob.size, blob.mtime_ns, blob.ctime_ns, max(links, 1), keep_values=True
        )

    async def change(self, change: Setting, caller: Caller) -> None:
        """Keeping the time lets a second rsync skip the file.

        tar rounds it to seconds. The tar that is reading the original must not see a change.
        """
        if change.mtime_ns is not None and change.mtime_ns // 10**9 != self.blob.mtime_ns // 10**9:
            self.blob.mtime_ns = change.mtime_ns
            with suppress(OSError):
                path = self.store.disk.path(self.blob.key)
                os.utime(path, ns=(change.mtime_ns, change.mtime_ns))

    async def open(self, flags: int, caller: Caller) -> Handle:
        store, blob = self.store, self.blob
        if store.index.get(blob.key) is not blob:
            raise refusal(errno.ESTALE)
        if writes(flags):
            return _Recopying()
        with ExitStack() as resources:
            resources.enter_context(store.in_use([blob.key]))
            fd = os.open(store.disk.path(blob.key), os.O_RDONLY)
            resources.callback(os.close, fd)
            resources.callback(store.disk.drop_pages, fd)
            return Descriptor(fd, resources.pop_all())


class _Recopying(Handle):
    """A blob never changes, but a prefix may be copied over itself."""

    def write(self, offset: int, data: bytes) -> None:
        if offset == 0 and not starts_like_a_blob(data):
            raise refusal(errno.EPERM)


class ArrivingFile(Entry):
    def __init__(self, directory: "ChunkDirectory", arrival: Arrival) -> None:
        self.directory, self.store = directory, directory.store
        self.arrival = arrival
        self.inode = Numbering.ARRIVAL.inode(arrival.serial)

    @property
    def adopted(self) -> ChunkFile | None:
        label = self.arrival.label
        blob = label and self.store.index.get(label.key)
        return ChunkFile(self.store, blob) if blob else None

    async def attributes(self) -> Attributes:
        arrival, now = self.arrival, time.time_ns()
        return Attributes(arrival.access, arrival.size, arrival.mtime_ns or now, now)

    async def change(self, change: Setting, caller: Caller) -> None:
        self.arrival.mtime_ns = change.mtime_ns or self.arrival.mtime_ns
        if self.adopted:
            await self.adopted.change(change, caller)

    async def open(self, flags: int, caller: Caller) -> Handle:
        if writes(flags):
            return _Copying(self, caller)
        return await self.adopted.open(flags, caller) if self.adopted else Handle()


class _Stray(Derived):
    """Stands in for a file that was put among the chunks and is no blob, to have it set aside."""

    def __init__(self, place: Place, name: str) -> None:
        super().__init__(place, CHUNKS)
        self.name = f"{CHUNKS}.{name}"


class _Copying(Handle):
    def __init__(self, file: ArrivingFile, caller: Caller) -> None:
        self._file = file
        self._arrival = file.arrival
        self._caller = caller
        self._place = file.directory.place
        self._intake = file.directory.open_intake()
        self._intake.begin(file.arrival)
        self._incoming = file.arrival.incoming
        self._keeper: Overwriter | None = None  # for what is no blob at all, and so the user's

    @property
    def _is_current(self) -> bool:
        """Until another handle begins the file again."""
        return self._incoming is self._arrival.incoming

    def write(self, offset: int, data: bytes) -> None:
        self._place.hear(Act.GO_ON, CHUNKS, self._caller)
        if not self._arrival.size and not starts_like_a_blob(data):
            stray = _Stray(self._place, self._arrival.name)
            self._keeper = Overwriter(stray, self._caller)
        if self._keeper:
            self._keeper.write(offset, data)
        self._intake.write(self._arrival, offset, data)

    async def drain(self) -> None:
        await self._intake.drain(self._arrival)

    def truncate(self, size: int) -> None:
        if size > self._arrival.size:
            self.write(size, b"")

    async def flush(self) -> None:
        """The shell closes a descriptor before it has written, so only a whole blob is judged."""
        await self.drain()
        if self._keeper:
            await self._keeper.flush()
        elif self._is_current and self._incoming and self._incoming.complete:
            self._intake.finish(self._arrival)
            if self._arrival.label:
                self._place.hear(Act.PROVE, CHUNKS, self._caller)
            await self._file.change(Setting(None, None, None, self._arrival.mtime_ns), self._caller)
            await self._place.folder.take_in()

    def release(self) -> None:
        if self._is_current:
            self._intake.finish(self._arrival)


class ChunkDirectory(Directory):
    def __init__(self, place: Place, store: Store, models: Models) -> None:
        self.place, self.folder, self.store = place, place.folder, store
        self.inode = derived_inode(place.folder, CHUNKS)
        self._models = models

    def open_intake(self) -> Intake:
        folder = self.folder
        folder.intake = folder.intake or Intake(self.store, self._models, folder.set_problem)
        return folder.intake

    async def attributes(self) -> Attributes:
        file = derived_attributes(self.folder, 0)
        mode = stat.S_IMODE(file.access.mode)
        access = file.access._replace(mode=stat.S_IFDIR | mode | (mode & 0o444) >> 2)
        copy = self.folder.copy
        seen_by_all = not copy.going or CHUNKS in copy.brought
        return file._replace(access=access, keep_name=seen_by_all, keep_values=True)

    def lookup(self, name: str, caller: Caller) -> Entry | None:
        folder = self.folder
        arrival = folder.intake.arrivals.get(name) if folder.intake else None
        if folder.prefix and not arrival and folder.copy.is_blind(caller.process.pid):
            return None
        blob = folder.prefix.view.blob(name) if folder.prefix else None
        if blob := blob or folder.listed.get(caller.thread, {}).get(name):
            return ChunkFile(self.store, blob)
        if arrival is None or (arrival.refusal and arrival.pid != caller.process.pid):
            return None
        arriving = ArrivingFile(self, arrival)
        return (name == arrival.name and arriving.adopted) or arriving

    async def listing(self, caller: Caller) -> Sequence[str]:
        folder = self.folder
        await self.place.until_current(CHUNKS, caller)
        if folder.prefix:
            await folder.prefix.view.measure()
        blobs = folder.prefix.view.blobs() if folder.prefix else []
        folder.listed[caller.thread] = {blob.label.name: blob for blob in blobs}
        return self.names(caller)

    def end_listing(self, caller: Caller) -> None:
        self.folder.listed.pop(caller.thread, None)

    def names(self, caller: Caller) -> list[str]:
        folder = self.folder
        stored = [blob.label.name for blob in folder.prefix.view.blobs()] if folder.prefix else []
        names = dict.fromkeys([*stored, *(folder.intake.arrivals if folder.intake else ())])
        return [name for name in names if self.lookup(name, caller)]

    async def create(
        self, name: str, mode: int, flags: int, caller: Caller
    ) -> tuple[Entry, Handle]:
        file = self._arrive(name, Act.CREATE if flags & os.O_EXCL else Act.WRITE, caller)
        return file, _Copying(file, caller)

    async def link(self, entry: Entry, name: str, caller: Caller) -> Entry:
        blob = _blob(entry)
        file, intake = self._arrive(name, Act.CREATE, caller), self.open_intake()
        if isinstance(blob, str):
            intake.refuse(file.arrival, blob)
        else:
            intake.accept(file.arrival, blob.fingerprint, blob.label)
            self.place.hear(Act.PROVE, CHUNKS, caller)
            await self.folder.take_in()
        return file.adopted or file

    async def rename(self, name: str, target: Directory, new_name: str, caller: Caller) -> None:
        entry = self.existing(name, caller)
        if not isinstance(target, ChunkDirectory):
            raise refusal(errno.EXDEV)  # mv then copies and removes
        blob = _blob(entry)
        if not isinstance(blob, str) and blob.label.name != new_name:
            raise refusal(errno.EPERM)  # a blob's name follows from what it holds
        await target.link(entry, new_name, caller)
        if target.folder is not self.folder:
            await self.remove(name, caller)
        elif self.folder.intake:
            self.folder.intake.arrivals.pop(name, None)

    async def remove(self, name: str, caller: Caller) -> None:
        folder = self.folder
        self.place.hear(Act.GO_ON, CHUNKS, caller)
        ready = folder.copy.going and folder.prefix and folder.prefix.view.ready
        if ready and caller.process.name not in TOOLS:
            # Or its end, a moment later, would recompute this blob.
            self.place.folders.end_copy(folder)
            await folder.take_in()
        folder.listed.get(caller.thread, {}).pop(name, None)
        if folder.intake and name in folder.intake.arrivals:
            folder.intake.remove(name)
        if folder.prefix and (blob := folder.prefix.view.blob(name)):
            folder.prefix.view.prune(blob)

    def _arrive(self, name: str, act: Act, caller: Caller) -> ArrivingFile:
        folder, meant = self.folder, blob_name(name)
        if not folder.directory.exists:
            raise refusal(errno.ENOENT)
        if meant is None:
            folder.set_problem(f"{CHUNKS}/{name}", "refused: only .kv and .ckpt files belong here")
            raise refusal(errno.EPERM)
        self.place.hear(act, CHUNKS, caller)
        access = _ACCESS._replace(uid=caller.uid, gid=caller.gid)
        arrival = Arrival(meant, access, caller.process.pid)
        self.open_intake().arrivals[name] = arrival
        return ArrivingFile(self, arrival)


def _blob(entry: Entry) -> Blob | str:
    """What a file holds, or why it was refused."""
    if isinstance(entry, ArrivingFile):
        return entry.adopted.blob if entry.adopted else entry.arrival.refusal or "it is not whole"
    if isinstance(entry, ChunkFile):
        return entry.blob
    raise refusal(errno.EXDEV)
