"""The SQLite database. Calls block, and any thread may make them."""

import errno
import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import xxhash

from kvfs.errors import CannotStart
from kvfs.files.pages import MOST_PAGES, zero_gaps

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
# Format 1 is whole without these, so a database gets them when it is first mounted.
_OPTIONAL_TABLES = (
    "marks (node INTEGER PRIMARY KEY, ctime_ns INTEGER NOT NULL, receipt BLOB, remark BLOB)",
    # Appended bytes, since SQLite would write a whole value again to extend it.
    "tails (node INTEGER, start INTEGER, data BLOB NOT NULL, PRIMARY KEY (node, start))",
)
_SHRINKING = "PRAGMA auto_vacuum = INCREMENTAL;"
_SPARE_PAGES = 256  # free pages that are left in the file, for the next writes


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


class Marks(NamedTuple):
    node: int
    ctime_ns: int
    receipt: bytes
    remark: bytes


class Content(NamedTuple):
    """A file's bytes, of which the database already has the first `kept`."""

    data: bytes
    kept: int = 0


@dataclass
class Changes:
    """One transaction. An empty note is no note."""

    rows: list[Row] = field(default_factory=list)
    marks: list[Marks] = field(default_factory=list)
    contents: dict[int, Content] = field(default_factory=dict)
    notes: dict[int, bytes] = field(default_factory=dict)
    removed: list[int] = field(default_factory=list)


def digest(data: bytes | bytearray | memoryview) -> bytes:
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
            "PRAGMA secure_delete = ON; PRAGMA journal_mode = TRUNCATE; PRAGMA synchronous = FULL;"
            f"PRAGMA temp_store = MEMORY; PRAGMA max_page_count = {MOST_PAGES}"
        )
        self._file = os.open(path, os.O_RDWR)

    def prepare(self) -> None:
        """Call before any use but `notes`. An audit does not, since it changes nothing."""
        with self._using() as db:
            for table in _OPTIONAL_TABLES:
                db.execute(f"CREATE TABLE IF NOT EXISTS {table}")

    def rows(self) -> list[Row]:
        with self._using() as db:
            return [Row(*row) for row in db.execute("SELECT * FROM nodes ORDER BY id")]

    def marks(self) -> list[Marks]:
        with self._using() as db:
            return [Marks(*row) for row in db.execute("SELECT * FROM marks")]

    def notes(self) -> dict[int, bytes]:
        with self._using() as db:
            return dict(db.execute("SELECT node, data FROM notes"))

    def content(self, node: int) -> bytes:
        with self._using() as db:
            return _content(db, node)

    def apply(self, changes: Changes) -> None:
        notes = [(node, note, digest(note)) for node, note in changes.notes.items() if note]
        removed = [(node,) for node in changes.removed]
        blank = [(node,) for node, note in changes.notes.items() if not note]
        with self._using() as db, db:
            db.execute("BEGIN")
            db.executemany("REPLACE INTO nodes VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", changes.rows)
            db.executemany("REPLACE INTO marks VALUES (?, ?, ?, ?)", changes.marks)
            for node, content in changes.contents.items():
                _store(db, node, content)
            db.executemany("REPLACE INTO notes VALUES (?, ?, ?)", notes)
            db.executemany("DELETE FROM nodes WHERE id = ?", removed)
            for table in "marks", "contents", "tails":
                db.executemany(f"DELETE FROM {table} WHERE node = ?", removed)
            db.executemany("DELETE FROM notes WHERE node = ?", removed + blank)

    def scrub(self) -> None:
        """Wipe what deleted rows have left in the file, and give back the space that they took.

        Reads may go on meanwhile, but nothing may be applied.
        """
        with self._using() as db:
            if _pragma(db, "freelist_count") > _SPARE_PAGES:
                shrinks = _pragma(db, "auto_vacuum")
                db.executescript("PRAGMA incremental_vacuum" if shrinks else f"{_SHRINKING} VACUUM")
            page_size = _pragma(db, "page_size")
        if zero_gaps(self._file, page_size):
            with self._using() as db:
                db.execute("PRAGMA shrink_memory")  # or SQLite would write its copies back

    def join_tails(self) -> None:
        """Leave each file in one piece, as format 1 has it."""
        with self._using() as db, db:
            db.execute("BEGIN")
            for (node,) in db.execute("SELECT DISTINCT node FROM tails").fetchall():
                _store(db, node, Content(_content(db, node)))

    def close(self) -> None:
        self._db.close()
        os.close(self._file)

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
        if (version := _pragma(db, "user_version")) > FORMAT:
            db.close()
            raise CannotStart(
                f"{path.parent} was written by a newer kvfs (format {version}): "
                "upgrade kvfs, or choose another --cache-dir"
            )
        (verdict,) = db.execute("PRAGMA quick_check(1)").fetchone()
        if verdict != "ok":
            raise ValueError(" ".join(verdict.split()))
        # SQLite checks its own structure, but not the bytes that it was given.
        has_tails = db.execute("SELECT 1 FROM sqlite_master WHERE name = 'tails'").fetchone()
        tailed = {node for (node,) in db.execute("SELECT node FROM tails")} if has_tails else ()
        for node, data, expected in db.execute(
            "SELECT id, data, digest FROM nodes LEFT JOIN contents ON id = node"
            " UNION ALL SELECT NULL, data, digest FROM notes"
        ):
            if digest(_content(db, node) if node in tailed else data or b"") != expected:
                raise ValueError("a file fails its checksum")
        orphans = "SELECT 1 FROM nodes WHERE parent != 0 AND parent NOT IN (SELECT id FROM nodes)"
        if db.execute(orphans).fetchone():
            raise ValueError("a file has lost its directory")


def _pragma(db: sqlite3.Connection, name: str) -> int:
    return int(db.execute(f"PRAGMA {name}").fetchone()[0])


def _content(db: sqlite3.Connection, node: int) -> bytes:
    head = db.execute("SELECT data FROM contents WHERE node = ?", (node,))
    tails = db.execute("SELECT data FROM tails WHERE node = ? ORDER BY start", (node,))
    return b"".join(data for (data,) in (*head, *tails))


def _store(db: sqlite3.Connection, node: int, content: Content) -> None:
    data, kept = content
    db.execute("DELETE FROM tails WHERE node = ? AND start >= ?", (node, kept))
    if kept:
        db.execute("INSERT INTO tails VALUES (?, ?, ?)", (node, kept, data[kept:]))
    else:
        db.execute("REPLACE INTO contents VALUES (?, ?)", (node, data))


def _create(path: Path) -> None:
    """The file appears with its tables in it, so an empty one is always damage."""
    draft = path.with_suffix(".new")
    draft.unlink(missing_ok=True)
    with closing(sqlite3.connect(draft)) as db:
        db.executescript(f"PRAGMA journal_mode = OFF; {_SHRINKING} BEGIN; {_SCHEMA} COMMIT;")
    draft.rename(path)
