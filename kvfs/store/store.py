"""The blobs of every model in one cache directory, kept under one quota."""

import errno
import math
import time
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import StrEnum

import trio
from cachetools import FIFOCache

from kvfs.bell import Bell
from kvfs.errors import BadBlob, Busy, OverQuota
from kvfs.sizes import format_size
from kvfs.store.blob import blob_size
from kvfs.store.disk import Disk
from kvfs.store.eviction import EvictionQueue
from kvfs.store.holds import Grip, Hold, Ledger
from kvfs.store.index import Blob, Index
from kvfs.store.keys import Fingerprint, Key, Label
from kvfs.store.unlinking import Unlinker


class Loss(StrEnum):
    """Why a blob that was wanted is gone."""

    EVICTION = "eviction"
    DAMAGE = "damage"
    REMOVAL = "removal"


@dataclass
class StoreCounts:
    written_bytes: int = 0
    evicted_chunks: int = 0
    corrupt_chunks: int = 0


class Store:
    """Belongs to the event loop; only `disk` may be used from other threads.

    Open it, take the holds that were recorded, then call `sweep`.
    """

    def __init__(self, disk: Disk, quota: int) -> None:
        self.disk = disk
        self.quota = quota
        self.stored_bytes = 0
        self.bytes_by_model = Counter[Fingerprint]()
        self.reserved_bytes = 0
        self.counts = StoreCounts()
        self.index = Index()
        self.ledger = Ledger(self.index, self._loosened)
        self.losses: FIFOCache[Key, Loss] = FIFOCache(20_000)
        self.lethal: set[Key] = set()  # they passed their checksum, and aborted llama.cpp
        # Carries the owner of each hold that lost a blob to eviction.
        self._tell_evicted, self.evicted = trio.open_memory_channel[object](math.inf)
        self._queue = EvictionQueue(self.ledger)
        self._writing: set[Key] = set()
        self._written = Bell()
        self._doomed: set[Blob] = set()
        self._undeleted: dict[Key, int] = {}
        self._unlinker = Unlinker()
        disk.prepare()
        self._scan()

    @property
    def used_bytes(self) -> int:
        return self.stored_bytes + self.reserved_bytes + sum(self._undeleted.values())

    def size_of(self, keys: Iterable[Key]) -> int:
        return sum(blob.size for key in keys if (blob := self.index.get(key)))

    def hold(
        self,
        keys: Iterable[Key] = (),
        grip: Grip = Grip.LOOSE,
        *,
        used: float = 0.0,
        owner: object = None,
    ) -> Hold:
        hold = Hold(self.ledger, grip, used, owner)
        hold.add(keys)
        return hold

    def in_use(self, keys: Iterable[Key]) -> Hold:
        return self.hold(keys, Grip.IN_USE)

    def sweep(self) -> None:
        """Delete the blobs that nobody holds, and evict down to the quota."""
        self._loosened([blob.key for blob in self.index])
        self.set_quota(self.quota)

    def check_quota(self, quota: int) -> None:
        if (pinned := self.size_of(self.ledger.gripped[Grip.PINNED])) > quota:
            raise Busy(f"{format_size(pinned)} is pinned: choose a larger quota, or remove a pin")

    def set_quota(self, quota: int) -> None:
        self.check_quota(quota)
        if not self._evict(self.used_bytes - quota):
            raise Busy("more than that is in use now: try again when the running work ends")
        self.quota = quota

    def room_beside(self, sizes: dict[Key, int]) -> int:
        """What the quota would have left with these blobs in it, after evicting all it can."""
        pinned = self.size_of(self.ledger.gripped[Grip.PINNED].keys() - sizes.keys())
        return self.quota - pinned - sum(sizes.values())

    def check_fits(self, sizes: dict[Key, int]) -> None:
        needed = sum(sizes.values())
        if self.used_bytes + needed > self.quota and (room := self.room_beside(sizes)) < 0:
            raise OverQuota(
                f"the state needs {format_size(needed)}, and the quota has "
                f"{format_size(needed + room)} that is not pinned: raise it in .kvfs/quota"
            )

    @contextmanager
    def reserve(self, size: int) -> Iterator[None]:
        """Make room for bytes that are about to be written. A refusal evicts nothing."""
        self._retry_deletions()
        over_quota = self.used_bytes + size - self.quota
        spare = self._unlinker.unfreed_bytes + self.disk.spare_bytes()
        over_disk = self.reserved_bytes + size - spare
        if not self._evict(max(over_quota, over_disk)):
            if over_quota > over_disk:
                raise OverQuota("the quota is taken by state that is pinned or in use")
            raise OSError(errno.ENOSPC, "the cache directory's filesystem is full: free some space")
        self.reserved_bytes += size
        try:
            yield
        finally:
            self.reserved_bytes -= size

    async def put(
        self, fingerprint: Fingerprint, label: Label, payload_size: int, fill: Callable[[str], None]
    ) -> None:
        """Have `fill` write a blob. One key can have several valid payloads, and the first wins."""
        key = label.key
        await self._written.until(lambda: key not in self._writing)
        if key in self.index:
            return
        size = blob_size(fingerprint, label, payload_size)
        self._writing.add(key)
        try:
            with self.reserve(size):
                await trio.to_thread.run_sync(self.disk.write, key, fill)
        finally:
            self._writing.remove(key)
            self._written.ring()
        self.register(fingerprint, label, size)

    def lacks(self, key: Key) -> bool:
        """Whether a blob is neither present nor on its way."""
        return key not in self.index and key not in self._writing

    def register(self, fingerprint: Fingerprint, label: Label, size: int) -> None:
        """Take in a blob file that was just published."""
        blob = Blob(label.key, label, fingerprint, size, time.time_ns())
        if blob.key in self.ledger.holders:
            blob.used = self.ledger.last_use(blob.key)
        self.counts.written_bytes += size
        self.losses.pop(blob.key, None)
        self._undeleted.pop(blob.key, None)
        self._add(blob)
        self._loosened([blob.key])

    def remove(self, fingerprints: Container[Fingerprint]) -> None:
        """Delete models' blobs, whoever holds them. One that is in use goes when that ends."""
        blobs = [blob for blob in self.index if blob.fingerprint in fingerprints]
        self._doomed.update(blobs)
        self._loosened(blob.key for blob in blobs)

    def discard_damaged(self, blob: Blob) -> None:
        if self.index.get(blob.key) is blob:
            self.counts.corrupt_chunks += 1
            self.losses[blob.key] = Loss.DAMAGE
            self._delete(blob)

    def _scan(self) -> None:
        for name in self.disk.names():
            try:
                head, stat = self.disk.read_head(name)
            except BadBlob:
                self.counts.corrupt_chunks += 1
                (self.disk.blobs / name).unlink()
                with suppress(ValueError):
                    self.losses[bytes.fromhex(name)] = Loss.DAMAGE
            else:
                key = bytes.fromhex(name)
                times = stat.st_mtime_ns, stat.st_ctime_ns
                self._add(Blob(key, head.label, head.fingerprint, head.size, *times))

    def _add(self, blob: Blob) -> None:
        self.index.add(blob)
        self.stored_bytes += blob.size
        self.bytes_by_model[blob.fingerprint] += blob.size

    def _loosened(self, keys: Iterable[Key]) -> None:
        for key in keys:
            if blob := self.index.get(key):
                if blob in self._doomed and key not in self.ledger.gripped[Grip.IN_USE]:
                    self.losses[key] = Loss.REMOVAL
                    self._delete(blob)
                elif key in self.ledger.holders:
                    self._queue.offer(blob)
                else:
                    self._delete(blob)

    def _evict(self, size: int) -> bool:
        victims = self._queue.victims(size) if size > 0 else []
        for blob in victims or ():
            self.counts.evicted_chunks += 1
            self.losses[blob.key] = Loss.EVICTION
            self._delete(blob)
            for hold in self.ledger.holders[blob.key]:
                if hold.owner is not None:
                    self._tell_evicted.send_nowait(hold.owner)
        return victims is not None

    def _delete(self, blob: Blob) -> None:
        self.index.remove(blob)
        self._queue.forget(blob.key)
        self._doomed.discard(blob)
        self.stored_bytes -= blob.size
        self.bytes_by_model[blob.fingerprint] -= blob.size
        self._undeleted[blob.key] = blob.size
        self._unlink(blob.key)

    def _unlink(self, key: Key) -> None:
        """A file that cannot be deleted still counts against the quota."""
        with suppress(OSError):
            with suppress(FileNotFoundError):
                self._unlinker.unlink(self.disk.path(key), self._undeleted[key])
            del self._undeleted[key]

    def _retry_deletions(self) -> None:
        for key in self._undeleted.keys() - self._writing:
            self._unlink(key)
