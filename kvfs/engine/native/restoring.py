"""Moving stored state into a sequence."""

import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from kvfs.engine.messages import NoRoom, Unusable
from kvfs.engine.native.context import Context
from kvfs.errors import BadBlob
from kvfs.store.disk import BlobFile, Disk
from kvfs.store.keys import KEY_BYTES, Kind
from kvfs.store.prefetch import Prefetcher


class Restorer:
    """Two threads take every other blob. Each reads and verifies one while the other loads.

    Loading on the thread that read keeps the bytes in that core's cache, which is worth a third
    of the time. They take strict turns, so the context still has one user at a time. Mapping
    the files is no faster, and a disk fault under a mapping would end the engine.
    """

    def __init__(self, context: Context, disk: Disk, note: int) -> None:
        """A blob can pass its checksum and still abort llama.cpp. `note` then has its key."""
        self._context = context
        self._disk = disk
        self._note = note
        self._helper = ThreadPoolExecutor(1, "restorer")
        self._prefetcher = Prefetcher(disk)

    def restore(self, sequence: int, blobs: Sequence[BlobFile], end: int) -> None:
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
            raise Unusable(blobs[-1].key, True)

    def load_alone(self, sequence: int, blob: BlobFile) -> None:
        self._load(sequence, blob, self._read(blob, np.empty(blob.size, np.uint8).data), blob.end)

    def _read(self, blob: BlobFile, buffer: memoryview) -> memoryview | None:
        try:
            return self._disk.read(blob.key, buffer)
        except BadBlob:
            return None

    def _load(self, sequence: int, blob: BlobFile, state: memoryview | None, end: int) -> None:
        if state is None:
            raise Unusable(blob.key, True)
        os.pwrite(self._note, blob.key, 0)
        try:
            if blob.kind is Kind.CHUNK:
                self._context.load_chunk(sequence, state, blob.start, min(blob.end, end))
            else:
                self._context.load_checkpoint(sequence, state)
        except NoRoom:
            raise Unusable(blob.key, False) from None
        finally:
            os.pwrite(self._note, bytes(KEY_BYTES), 0)
