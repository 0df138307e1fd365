"""Deleting files without waiting for their pages and blocks to be freed.

That takes a quarter of a second for each gigabyte, and falls to whoever lets go of a file last. So
the name goes at once, and a thread closes a descriptor that was kept.
"""

import os
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

from kvfs.sizes import MIB

_WORTH_A_THREAD = MIB
_MOST_DESCRIPTORS = 400  # of the 1,024 that a process often has


class Unlinker:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "unlinker")
        self._sizes: deque[int] = deque()  # of the files that the thread has yet to close

    @property
    def unfreed_bytes(self) -> int:
        return sum(self._sizes.copy())

    def unlink(self, path: str, size: int) -> None:
        with ExitStack() as afterwards:
            if size >= _WORTH_A_THREAD and len(self._sizes) < _MOST_DESCRIPTORS:
                with suppress(OSError):  # without a descriptor it is only slower
                    afterwards.callback(self._thread.submit, self._close, os.open(path, os.O_PATH))
                    self._sizes.append(size)
            os.unlink(path)

    def _close(self, fd: int) -> None:
        os.close(fd)
        self._sizes.popleft()
