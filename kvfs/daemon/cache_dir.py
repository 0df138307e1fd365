"""The cache directory: its lock, its database and its small files."""

import fcntl
import os
import time
from contextlib import suppress
from pathlib import Path

from kvfs.errors import CannotStart, describe
from kvfs.files.database import Database

DATABASE = "kvfs.db"
_OWN_NAMES = {"blobs", "tmp", "lock", "suspects", "models.json", "models.new", "lost+found"}
_STOPPING = "stopping"
_GRACE_SECONDS = 1.0  # for a daemon that has just been unmounted to say that it is stopping


class CacheDirectory:
    """Held by one process at a time."""

    def __init__(self, root: Path, purpose: str) -> None:
        self.root = root
        try:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._refuse_foreign()
            self._lock = lock(root)
            self.database = Database(root / DATABASE)
            root.chmod(0o700)
        except OSError as error:
            raise CannotStart(
                f"cannot use {root} ({describe(error)}): choose another --cache-dir"
            ) from None
        self._announce(f"process {os.getpid()}, {purpose}")

    @property
    def default_quota(self) -> int:
        usage = os.statvfs(self.root)
        return usage.f_blocks * usage.f_frsize // 10

    def announce_stopping(self) -> None:
        self._announce(_STOPPING)

    def close(self) -> None:
        self.database.close()
        os.close(self._lock)

    def _refuse_foreign(self) -> None:
        """kvfs deletes what it does not know in blobs/ and tmp/, so they must be its own."""
        names = set(os.listdir(self.root))
        if DATABASE not in names and any(
            not name.startswith("kvfs.") for name in names - _OWN_NAMES
        ):
            raise CannotStart(f"{self.root} holds other files: choose an empty --cache-dir")
        if DATABASE not in names and names & {"blobs", "tmp"}:
            raise CannotStart(
                f"{self.root} has lost its {DATABASE} and nothing was changed: "
                "restore it from a backup, or choose an empty --cache-dir"
            )

    def _announce(self, holder: str) -> None:
        with suppress(OSError):  # the disk may be full
            (self.root / "lock").write_text(holder, errors="replace")


def lock(root: Path) -> int:
    """Returns a descriptor that holds a cache directory for this process until it is closed."""
    directory, deadline = os.open(root, os.O_RDONLY), time.monotonic() + _GRACE_SECONDS
    while True:
        with suppress(BlockingIOError):
            fcntl.flock(directory, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return directory
        holder = "another kvfs"
        with suppress(OSError):
            holder = (root / "lock").read_text(errors="replace") or holder
        if holder != _STOPPING and time.monotonic() > deadline:
            os.close(directory)
            raise CannotStart(
                f"{root} is in use by {holder}: stop that, or choose another --cache-dir"
            )
        time.sleep(0.02)
