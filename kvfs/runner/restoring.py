"""Moving stored state into a sequence. Runs on the engine's thread."""

from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing

import numpy as np

from kvfs.engine.context import Context, NoRoom
from kvfs.errors import BadBlob
from kvfs.sizes import MIB
from kvfs.store.index import Blob
from kvfs.store.keys import Kind
from kvfs.store.store import Store

# Readers fill and verify buffers while llama.cpp copies from an earlier one. A mapping would
# save a copy, but a disk fault under it is a signal that ends the daemon.
_READERS = 2
_BUFFERED_BYTES = 48 * MIB


class Unusable(Exception):
    """A blob is damaged, or llama.cpp would not take it, which lack of cells also causes."""

    def __init__(self, blob: Blob, *, damaged: bool) -> None:
        self.blob = blob
        self.damaged = damaged


class Restorer:
    def __init__(self, context: Context, store: Store) -> None:
        self._context = context
        self._disk = store.disk
        self._suspects = store.suspects
        self._readers = ThreadPoolExecutor(_READERS, "reader")

    def restore(self, sequence: int, blobs: Sequence[Blob], end: int) -> None:
        """Load chunks in order and then any checkpoint, to make a sequence `end` tokens long."""
        chunks = [blob for blob in blobs if blob.label.kind is Kind.CHUNK]
        for group in chunks, blobs[len(chunks) :]:
            with closing(self._read(group)) as payloads:
                for blob, payload in payloads:
                    self._load(sequence, blob, payload, end)
        if blobs and self._context.length(sequence) != end:
            raise Unusable(blobs[-1], damaged=True)

    def close(self) -> None:
        self._readers.shutdown()

    def _load(self, sequence: int, blob: Blob, payload: Future[memoryview], end: int) -> None:
        label = blob.label
        try:
            state = payload.result()
            with self._suspects.watching(blob.key):
                if label.kind is Kind.CHUNK:
                    self._context.load_chunk(sequence, state, label.start, min(label.end, end))
                else:
                    self._context.load_checkpoint(sequence, state)
        except (BadBlob, NoRoom) as error:
            raise Unusable(blob, damaged=isinstance(error, BadBlob)) from None

    def _read(self, blobs: Sequence[Blob]) -> Generator[tuple[Blob, Future[memoryview]]]:
        """Each payload is valid until the next one is asked for."""
        size = max((blob.size for blob in blobs), default=1)
        depth = min(max(_BUFFERED_BYTES // size, 2), _READERS + 1, len(blobs))
        buffers = [np.empty(size, np.uint8).data for _ in range(depth)]
        ahead: deque[tuple[Blob, Future[memoryview]]] = deque()
        try:
            for number, blob in enumerate(blobs):
                read = self._readers.submit(self._disk.read, blob.key, buffers[number % depth])
                ahead.append((blob, read))
                if len(ahead) == depth:
                    yield ahead.popleft()
            while ahead:
                yield ahead.popleft()
        finally:
            wait([read for _, read in ahead])
