"""Auditing a cache directory that no daemon is using."""

from contextlib import closing
from pathlib import Path

from kvfs.daemon.cache_dir import DATABASE, CacheDirectory
from kvfs.errors import CannotStart
from kvfs.prefixes.record import unpack_records
from kvfs.store.audit import Audit, audit
from kvfs.store.disk import Disk


def check(root: Path) -> Audit:
    """Opening the database checks it, and every user's file in it."""
    if not (root / DATABASE).exists():
        raise CannotStart(f"{root} holds no kvfs cache: give its --cache-dir")
    with closing(CacheDirectory(root, "checking it")) as cache:
        records = (unpack_records(note).values() for note in cache.database.notes().values())
        held = {key for views in records for _, stake in views for key in stake.keys}
        return audit(Disk(root), held)
