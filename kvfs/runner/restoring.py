"""Moving stored state into a sequence. Runs on the engine's thread."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from kvfs.engine.context import Context, NoRoom
from kvfs.errors import BadBlob
from kvfs.store.index import Blob
from kvfs.store.keys import Kind
from kvfs.store.prefetch import Prefetcher
from kvfs.store.store import Store


class Unusable(Exception):
    """A blob is damaged, or llama.cpp would not take it, which lack of cells also causes."""

    def __init__(self, blob: Blob, *, damaged: bool) -> None:
        self.blob = blob
        self.damaged = damaged


class Restorer:
    """Two threads take every other blob. Each reads and verifies one while the other loads.

    Loading on the thread that read keeps the bytes in that core's cache, which is worth a third
    of the time. They take strict turns, so the context still has one user at a time. Mapping
    the files is no faster, and a disk fault under a mapping would end the daemon.
    """

    def __init__(self, context: Context, store: Store) -> None:
        self._context = context
        self._disk = store.disk
        self._suspects = store.suspects
        self._helper = ThreadPoolExecutor(1, "restorer")
        self._prefetcher = Prefetcher(store.disk)

    def restore(self, sequence: int, blobs: Sequence[Blob], end: int) -> None:
        """Load chunks in order and then any checkpoint, to make a sequence `end` tokens long."""
        turns = threading.Semaphore(1), threading.Semaphore(0)
        failures: list[Exception] = []

        def take_turns(side: int) -> None:
            mine = blobs[side::2]
            try:
                buffer = np.empty(max((blob.size for blob in mine), default=0), np.uint8).data
                for blob in self._prefetcher.fetched(mine):
                    state = self._read(blob, buffer)
                    turns[side].acquire()
                    if failures:
                        return
                    self._load(sequence, blob, state, end)
                    turns[1 - side].release()
            except Exception as error:
                failures.append(error)
                turns[1 - side].release()

        helper = self._helper.submit(take_turns, 1)
        take_turns(0)
        helper.result()
        if failures:
            raise failures[0]
        if self._context.length(sequence) != end:
            raise Unusable(blobs[-1], damaged=True)

    def close(self) -> None:
        self._helper.shutdown()
        self._prefetcher.close()

    def _read(self, blob: Blob, buffer: memoryview) -> memoryview | None:
        try:
            return self._disk.read(blob.key, buffer)
        except BadBlob:
            return None

    def _load(self, sequence: int, blob: Blob, state: memoryview | None, end: int) -> None:
        if state is None:
            raise Unusable(blob, damaged=True)
        label = blob.label
        try:
            with self._suspects.watching(blob.key):
                if label.kind is Kind.CHUNK:
                    self._context.load_chunk(sequence, state, label.start, min(label.end, end))
                else:
                    self._context.load_checkpoint(sequence, state)
        except NoRoom:
            raise Unusable(blob, damaged=False) from None
