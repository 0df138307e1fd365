"""The SQLite database. Calls block, and any thread may make them."""

import errno
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import xxhash

from kvfs.errors import CannotStart

FORMAT = 1
_SCHEMA = f"""
    CREATE TABLE nodes (
        id INTEGER PRIMARY KEY, parent INTEGER NOT NULL, name BLOB NOT NULL,
        mode INTEGER NOT NULL, uid INTEGER NOT NULL, gid INTEGER NOT NULL,
        mtime_ns INTEGER NOT NULL, size INTEGER NOT NULL, digest BLOB NOT NULL
    );
    CREATE TABLE contents (node INTEGER PRIMARY KEY, data BLOB NOT NULL);
    CREATE TABLE notes (node INTEGER PRIMARY KEY, data BLOB NOT NULL, digest BLOB NOT NULL);
    PRAGMA user_version = {FORMAT};
"""


class Row(NamedTuple):
    id: int
    parent: int
    name: bytes
    mode: int
    uid: int
    gid: int
    mtime_ns: int
    size: int
    digest: bytes


@dataclass
class Changes:
    """One transaction. An empty note is no note."""

    rows: list[Row] = field(default_factory=list)
    contents: dict[int, bytes] = field(default_factory=dict)
    notes: dict[int, bytes] = field(default_factory=dict)
    removed: list[int] = field(default_factory=list)


def digest(data: bytes | memoryview) -> bytes:
    return xxhash.xxh3_128_digest(data)


class Database:
    def __init__(self, path: Path) -> None:
        """Open or create the database. One that is damaged or too new is left untouched."""
        self._lock = threading.Lock()
        try:
            if not path.exists():
                _create(path)
            self._db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        except sqlite3.Error as error:
            raise CannotStart(f"cannot open {path} ({error}): check its disk") from None
        try:
            self._verify(path)
        except (sqlite3.Error, TypeError, ValueError) as error:
            self._db.close()
            raise CannotStart(
                f"{path} is damaged ({error}) and nothing was changed: "
                "restore it from a backup, or choose another --cache-dir"
            ) from None
        # Deleted text must not survive, so freed pages are zeroed and there is no WAL.
        self._db.executescript(
            "PRAGMA secure_delete = ON; PRAGMA journal_mode = TRUNCATE; PRAGMA synchronous = FULL"
        )

    def rows(self) -> list[Row]:
        with self._using() as db:
            return [Row(*row) for row in db.execute("SELECT * FROM nodes ORDER BY id")]

    def notes(self) -> dict[int, bytes]:
        with self._using() as db:
            return dict(db.execute("SELECT node, data FROM notes"))

    def content(self, node: int) -> bytes:
        with self._using() as db:
            row = db.execute("SELECT data FROM contents WHERE node = ?", (node,)).fetchone()
        return row[0] if row else b""

    def apply(self, changes: Changes) -> None:
        notes = [(node, note, digest(note)) for node, note in changes.notes.items() if note]
        removed = [(node,) for node in changes.removed]
        blank = [(node,) for node, note in changes.notes.items() if not note]
        with self._using() as db, db:
            db.execute("BEGIN")
            db.executemany("REPLACE INTO nodes VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", changes.rows)
            db.executemany("REPLACE INTO contents VALUES (?, ?)", changes.contents.items())
            db.executemany("REPLACE INTO notes VALUES (?, ?, ?)", notes)
            db.executemany("DELETE FROM nodes WHERE id = ?", removed)
            db.executemany("DELETE FROM contents WHERE node = ?", removed)
            db.executemany("DELETE FROM notes WHERE node = ?", removed + blank)

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def _using(self) -> Iterator[sqlite3.Connection]:
        with self._lock:
            try:
                yield self._db
            except sqlite3.DatabaseError as error:
                code = errno.ENOSPC if error.sqlite_errorcode == sqlite3.SQLITE_FULL else errno.EIO
                raise OSError(code, f"cannot use the cache directory: {error}") from error

    def _verify(self, path: Path) -> None:
        db = self._db
        (version,) = db.execute("PRAGMA user_version").fetchone()
        if version > FORMAT:
            db.close()
            raise CannotStart(
                f"{path.parent} was written by a newer kvfs (format {version}): "
                "upgrade kvfs, or choose another --cache-dir"
            )
        (verdict,) = db.execute("PRAGMA quick_check(1)").fetchone()
        if verdict != "ok":
            raise ValueError(" ".join(verdict.split()))
        # SQLite checks its own structure, but not the bytes that it was given.
        for data, expected in db.execute(
            "SELECT data, digest FROM nodes LEFT JOIN contents ON id = node"
            " UNION ALL SELECT data, digest FROM notes"
        ):
            if digest(data or b"") != expected:
                raise ValueError("a file fails its checksum")
        orphans = "SELECT 1 FROM nodes WHERE parent != 0 AND parent NOT IN (SELECT id FROM nodes)"
        if db.execute(orphans).fetchone():
            raise ValueError("a file has lost its directory")


def _create(path: Path) -> None:
    """The file appears with its tables in it, so an empty one is always damage."""
    draft = path.with_suffix(".new")
    draft.unlink(missing_ok=True)
    with closing(sqlite3.connect(draft)) as db:
        db.executescript(f"PRAGMA journal_mode = OFF; BEGIN; {_SCHEMA} COMMIT;")
    draft.rename(path)
