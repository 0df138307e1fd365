"""Sharing blobs through a bucket. Whatever goes wrong there costs a bounded wait, and no more."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import trio
from cachetools import LRUCache

from kvfs.bell import Bell
from kvfs.errors import BadBlob, OverQuota
from kvfs.sizes import MIB
from kvfs.store.holds import Hold
from kvfs.store.incoming import Incoming
from kvfs.store.index import Blob
from kvfs.store.keys import CHUNK_TOKENS, Chain, Fingerprint, Key, Kind, Label, chunk_start
from kvfs.store.store import Store

if TYPE_CHECKING:  # obstore is loaded only by a daemon that has a remote
    from kvfs.store.bucket import Bucket

Result = TypeVar("Result")

PATIENCE_SECONDS = 3  # for a lookup, and for a download's next piece
SLOWEST_BYTES_PER_SECOND = 2 * MIB
PAUSE_SECONDS = 15  # after a failure, so that an outage does not delay every request
MAX_QUEUED_UPLOADS = 8192
_WIDTH = 8
_ACTIVITIES = "fetching", "uploading"


class _Unreachable(Exception):
    """The bucket failed. Its own message is dropped, since it may quote a credential."""


@dataclass
class RemoteCounts:
    remote_hits: int = 0
    remote_misses: int = 0
    remote_errors: int = 0
    remote_fetched_bytes: int = 0
    remote_uploaded_bytes: int = 0


class Remote:
    def __init__(self, bucket: "Bucket", store: Store, *, read_only: bool) -> None:
        self.counts = RemoteCounts()
        self._bucket = bucket
        self._store = store
        self._read_only = read_only
        # A call that is given up keeps its thread, which must not be one that commits need.
        self._threads = {activity: trio.CapacityLimiter(2 * _WIDTH) for activity in _ACTIVITIES}
        # Apart, since a daemon may be allowed to read and not to write.
        self._paused_until = dict.fromkeys(_ACTIVITIES, 0.0)
        self._queue: dict[Key, int] = {}  # with who may read each
        self._queue_changed = Bell()
        self._whole_there: LRUCache[Key, bool] = LRUCache(100_000)
        self._shared_with: LRUCache[Key, int] = LRUCache(100_000)

    @property
    def pending_uploads(self) -> int:
        return len(self._queue)

    async def fetch(self, chain: Chain, have: int, hold: Hold, final: int | None) -> None:
        """Bring in the blobs that let a chain resume later than `have` tokens.

        `final` is where its last checkpoint belongs, on a model that has any.
        """
        if trio.current_time() < self._paused_until["fetching"]:
            return
        with self._failures("fetching"):
            with trio.fail_after(PATIENCE_SECONDS):
                offers = await self._survey(chain, chunk_start(have), final)
            wanted = self._choose(chain, offers, have, final is not None)
            if not wanted:
                self.counts.remote_misses += 1
            size = sum(offers[label] for label in wanted)
            with trio.fail_after(PATIENCE_SECONDS + size / SLOWEST_BYTES_PER_SECOND):
                await _each(wanted, lambda label: self._download(chain, label, hold))

    def share(self, keys: Iterable[Key], readers: int) -> None:
        """Queue uploads in order. What finds no place waits for its prefix's next prefill.

        A blob gives its text away, so it is for `readers` alone: the read bits of a mode.
        """
        if self._read_only:
            return
        for key in keys:
            done = self._whole_there.get(key) and not readers & ~self._shared_with.get(key, readers)
            if not done and len(self._queue) < MAX_QUEUED_UPLOADS:
                self._queue[key] = self._queue.get(key, 0) | readers
        self._queue_changed.ring()

    async def upload_forever(self) -> None:
        while True:
            await self._queue_changed.until(lambda: self._queue)
            await trio.sleep_until(self._paused_until["uploading"])
            with self._failures("uploading"):
                await _each(list(self._queue), self._upload, width=2)

    async def drain(self) -> None:
        await self._queue_changed.until(lambda: not self._queue)

    async def _survey(self, chain: Chain, first: int, final: int | None) -> dict[Label, int]:
        """List parent after parent until the chain breaks. A plain miss is one request."""
        offers: dict[Label, int] = {}

        async def look(start: int) -> None:
            offers.update(await self._call("fetching", self._bucket.offers, chain, start, final))

        starts, count = range(first, len(chain) + 1, CHUNK_TOKENS), 1
        while starts and self._reach(chain, offers) >= starts[0]:
            await _each(starts[:count], look)
            starts, count = starts[count:], 4 * _WIDTH
        return offers

    def _reach(self, chain: Chain, offers: dict[Label, int]) -> int:
        """How far chunks, here or there, run unbroken."""
        for key, label in zip(chain.keys, chain.chunks, strict=True):
            if key not in self._store.index and label not in offers:
                short = (o.end for o in offers if o.kind is Kind.CHUNK and o.start == label.start)
                return max(short, default=label.start)
        return len(chain)

    def _choose(
        self, chain: Chain, offers: dict[Label, int], have: int, checkpointed: bool
    ) -> list[Label]:
        reach = resume = self._reach(chain, offers)
        wanted = [
            label
            for label in sorted(offers)
            if label.kind is Kind.CHUNK
            and label.end == min(label.start + CHUNK_TOKENS, reach) > label.start
        ]
        if checkpointed:
            known = [blob.label for blob in self._store.index.checkpoints(chain).values()]
            usable = [o for o in (*offers, *known) if o.kind is Kind.CHECKPOINT and o.end <= reach]
            resume = max((label.end for label in usable), default=0)
            wanted = [label for label in wanted if label.start < resume or reach == len(chain)]
            # The very last is no use to a request for exactly these tokens.
            spare = max((label.end for label in usable if label.end < len(chain)), default=0)
            wanted += [label for label in usable if label.end in (resume, spare)]
        self._whole_there.update({o.key: self._whole_there.get(o.key, True) for o in offers})
        if resume <= have:
            return []
        return [o for o in wanted if self._store.lacks(o.key) and self._whole_there[o.key]]

    async def _download(self, chain: Chain, label: Label, hold: Hold) -> None:
        async def judge(fingerprint: Fingerprint) -> str | None:
            return None if fingerprint == chain.fingerprint else "foreign"

        blob = Incoming(self._store, judge, label.name, hold)
        # Without room here the blob is simply missing.
        with suppress(OverQuota, OSError), closing(blob):
            try:
                pieces = self._bucket.download(chain.fingerprint, label)
                while (piece := await self._next_piece(pieces)) is not None:
                    blob.feed(memoryview(piece))
                    await blob.drain()
                    self.counts.remote_fetched_bytes += len(piece)
                if blob.finish().label != label:
                    raise BadBlob("misnamed")
            except BadBlob:
                self.counts.remote_errors += 1
                self._store.counts.corrupt_chunks += 1
                self._whole_there[label.key] = False  # the next upload replaces it
            else:
                self.counts.remote_hits += 1

    async def _upload(self, key: Key) -> None:
        blob, readers = self._store.index.get(key), self._queue[key]
        damaged_there = self._whole_there.get(key) is False
        if blob and (
            damaged_there
            or not await self._call(
                "uploading", self._bucket.has, blob.fingerprint, blob.label, readers
            )
        ):
            await self._send(blob, readers)
        elif blob:
            self._whole_there[key] = True
        self._shared_with[key] = readers
        if self._queue[key] == readers:
            del self._queue[key]
        self._queue_changed.ring()

    async def _send(self, blob: Blob, readers: int) -> None:
        disk = self._store.disk
        try:
            await trio.to_thread.run_sync(disk.read, blob.key)
        except BadBlob:
            self._store.discard_damaged(blob)
            return
        except OSError as error:
            raise _Unreachable(type(error).__name__) from None
        try:
            upload = partial(self._bucket.upload, blob.fingerprint, blob.label)
            await self._call("uploading", upload, disk.path(blob.key), readers)
        except _Unreachable:
            if blob.key in self._store.index:
                raise
        else:
            self.counts.remote_uploaded_bytes += blob.size
            self._whole_there[blob.key] = True

    @contextmanager
    def _failures(self, activity: str) -> Iterator[None]:
        try:
            yield
        except* (_Unreachable, trio.TooSlowError) as errors:
            self.counts.remote_errors += 1
            self._paused_until[activity] = trio.current_time() + PAUSE_SECONDS
            logging.warning("the remote failed while %s: %r", activity, errors.exceptions[0])

    async def _call(self, activity: str, work: Callable[..., Result], *arguments: Any) -> Result:
        try:
            return await trio.to_thread.run_sync(
                work, *arguments, abandon_on_cancel=True, limiter=self._threads[activity]
            )
        except Exception as error:
            raise _Unreachable(type(error).__name__) from None

    async def _next_piece(self, pieces: Iterator[Any]) -> Any:
        with trio.fail_after(PATIENCE_SECONDS):
            return await self._call("fetching", next, pieces, None)


async def _each(items: Iterable[Any], act: Callable[[Any], Any], width: int = _WIDTH) -> None:
    remaining = iter(items)

    async def work() -> None:
        for item in remaining:
            await act(item)

    async with trio.open_nursery() as nursery:
        for _ in range(width):
            nursery.start_soon(work)
