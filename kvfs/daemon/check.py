"""Auditing a cache directory that no daemon is using."""

from contextlib import closing
from pathlib import Path

from kvfs.daemon.cache_dir import DATABASE, CacheDirectory
from kvfs.errors import CannotStart
from kvfs.prefixes.record import held_keys
from kvfs.store.audit import Audit, audit
from kvfs.store.disk import Disk


def check(root: Path) -> Audit:
    """Opening the database checks it, and every user's file in it."""
    if not (root / DATABASE).exists():
        raise CannotStart(f"{root} holds no kvfs cache: give its --cache-dir")
    with closing(CacheDirectory(root, "checking it")) as cache:
        held = {key for note in cache.database.notes().values() for key in held_keys(note)}
        return audit(Disk(root), held)
