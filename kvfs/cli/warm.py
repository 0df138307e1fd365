"""`kvfs warm`."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import click

from kvfs.cli.client import cause_in, printable, require_inside
from kvfs.cli.gathering import Gathered, gather
from kvfs.cli.progress import Progress
from kvfs.errors import BadInput, Failed, KvfsError, describe
from kvfs.names import CHUNKS, MAX_FILE_BYTES, SOURCES, SYSTEM
from kvfs.sizes import format_size

_FIRST_LOOK_MILLISECONDS = 300


def warm(prefix: Path, paths: Sequence[Path], *, watch: bool) -> None:
    require_inside(prefix)
    found = gather(paths)
    if named := [path for path in paths if path in found.skipped]:
        raise BadInput(f"{printable(str(named[0]))}: {found.skipped[named[0]]}")
    _tell_of_skips(found, Gathered())
    _write(prefix, found)
    while watch:
        found = _follow(prefix, paths, found)


def refill(top: Path) -> None:
    require_inside(top)
    if not top.is_dir():
        raise BadInput(f"{top} is not a directory: give the files to make it from")
    failures = 0
    for name, directories, files in os.walk(top):
        directories[:] = sorted({*directories} - {CHUNKS})
        for source in [*filter(files.__contains__, SOURCES)][-1:]:
            try:
                _touch(Path(name, source))
            except KvfsError as error:
                failures += 1
                _say(f"{name}: {describe(error)}")
    if failures:
        raise Failed(f"{failures} could not be made ready")


def _follow(prefix: Path, paths: Sequence[Path], found: Gathered) -> Gathered:
    """Returns when there are other directories to watch."""
    from watchfiles import watch

    watched = _existing(found)
    changes = watch(
        *watched,
        watch_filter=None,
        recursive=False,
        rust_timeout=_FIRST_LOOK_MILLISECONDS,
        yield_on_timeout=True,
    )
    for number, changed in enumerate(changes):
        if changed or not number:  # what came before the watch began is not reported
            try:
                before, found = found, gather(paths)
                _tell_of_skips(found, before)
                if found.sections != before.sections:
                    _write(prefix, found)
            except KvfsError as error:
                _say(describe(error))
            if _existing(found) != watched:
                break
    return found


def _existing(found: Gathered) -> set[Path]:
    """A directory that is gone will show in the one above it."""
    return {next(p for p in (one, *one.parents) if p.exists()) for one in found.directories}


def _write(prefix: Path, found: Gathered) -> None:
    if not found.sections:
        raise BadInput("there is no text file to read")
    prefix.mkdir(parents=True, exist_ok=True)
    source = prefix / SYSTEM
    old = source.read_bytes() if source.exists() else b""
    if len(new := found.after(old)) > MAX_FILE_BYTES:
        raise BadInput(f"the files hold more than {format_size(MAX_FILE_BYTES)}")
    if new == old:
        return _touch(source)

    def opener(path: str, flags: int) -> int:
        return os.open(path, flags, 0o600 | found.shared)

    with _prefilling(prefix), open(source, "wb", opener=opener) as file:
        file.write(new)
    return None


def _touch(source: Path) -> None:
    """With the time that it has. Its close waits for what is missing."""
    with _prefilling(source.parent), open(source, "ab") as file:
        status = os.fstat(file.fileno())
        os.utime(file.fileno(), ns=(status.st_atime_ns, status.st_mtime_ns))


@contextmanager
def _prefilling(prefix: Path) -> Iterator[None]:
    try:
        with Progress(prefix):
            yield
    except OSError as error:
        cause = cause_in(prefix, SYSTEM) or cause_in(prefix, "error") or describe(error)
        raise Failed(cause) from None
    if earlier := cause_in(prefix, "error:"):
        raise Failed(earlier)


def _tell_of_skips(found: Gathered, before: Gathered) -> None:
    for path in sorted(found.skipped.keys() - before.skipped.keys()):
        _say(f"skipped {os.path.relpath(path)}: {found.skipped[path]}")


def _say(line: str) -> None:
    click.echo(printable(line), err=True)
