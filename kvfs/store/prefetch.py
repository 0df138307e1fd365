"""Keeping the disk busy during a restore.

The kernel's read-ahead starts small in every file, so reading blobs one after another leaves the
disk idle much of the time. Several at once are as fast as one file of their joint size.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from kvfs.store.disk import BlobFile, Disk

_THREADS = 4
_BLOBS_AHEAD = 3  # for each reader; more would only crowd the page cache


class Prefetcher:
    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self._threads = ThreadPoolExecutor(_THREADS, "prefetcher")

    def fetched(self, blobs: Sequence[BlobFile]) -> Iterator[BlobFile]:
        """Yields each blob once it is in the page cache, with the next few on their way."""
        fetches: deque[Future[None] | None] = deque()
        for number, blob in enumerate(blobs):
            fetches.extend(map(self._fetch, blobs[number + len(fetches) : number + _BLOBS_AHEAD]))
            if fetch := fetches.popleft():
                fetch.result()
            yield blob

    def _fetch(self, blob: BlobFile) -> Future[None] | None:
        if self._disk.is_in_page_cache(blob.key, blob.size):
            return None
        return self._threads.submit(self._disk.load_pages, blob.key, blob.size)
