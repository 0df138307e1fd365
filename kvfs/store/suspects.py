"""Remembers the blob that llama.cpp was reading when the daemon died.

A blob can pass its checksum and still abort llama.cpp. Without this note, every restart
would try it again.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kvfs.store.keys import KEY_BYTES, Key

_NONE = bytes(KEY_BYTES)
_REMEMBERED = 100


class Suspects:
    """A file of keys: the one being restored now, then those that past daemons died on."""

    def __init__(self, root: Path) -> None:
        self._fd = os.open(root / "suspects", os.O_RDWR | os.O_CREAT, 0o600)
        data = os.pread(self._fd, KEY_BYTES * _REMEMBERED, 0)
        keys = [data[i : i + KEY_BYTES] for i in range(0, len(data), KEY_BYTES)]
        self.latest = keys[0] if keys else _NONE
        self._keys = [key for key in keys if key != _NONE]

    def __contains__(self, key: Key) -> bool:
        return key in self._keys

    def acknowledge(self) -> None:
        """Call once the latest suspect has been deleted."""
        self._write(_NONE + b"".join(self._keys))

    @contextmanager
    def watching(self, key: Key) -> Iterator[None]:
        self._write(key)
        try:
            yield
        finally:
            self._write(_NONE)

    def close(self) -> None:
        os.close(self._fd)

    def _write(self, data: bytes) -> None:
        with suppress(OSError):  # a failing disk must not stop a restore
            os.pwrite(self._fd, data, 0)
