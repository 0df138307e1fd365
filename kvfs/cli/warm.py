"""`kvfs warm`."""

import errno
import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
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
    found = gather(paths, prefix)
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
    """Returns after a change, since that may have made, or replaced, a directory to watch."""
    from watchfiles import watch

    # A directory that is gone will show in the one above it.
    watched = {next(p for p in (one, *one.parents) if p.exists()) for one in found.directories}
    changes = watch(
        *watched,
        watch_filter=None,
        recursive=False,
        rust_timeout=_FIRST_LOOK_MILLISECONDS,
        yield_on_timeout=True,
    )
    with suppress(FileNotFoundError), closing(changes):
        for number, changed in enumerate(changes):
            if changed or not number:  # what came before the watch began is not reported
                before = found
                try:
                    _tell_of_skips(found := gather(paths, prefix), before)
                    if found.sections != before.sections:
                        _write(prefix, found)
                except KvfsError as error:
                    _say(describe(error))
                if changed or found.directories != before.directories:
                    break
    return found


def _write(prefix: Path, found: Gathered) -> None:
    if not found.sections:
        raise BadInput("there is no text file to read")
    if prefix.is_file():
        raise BadInput(f"{prefix} is a file: name the prefix's directory")
    prefix.mkdir(parents=True, exist_ok=True)
    source = prefix / SYSTEM
    old = source.read_bytes() if source.exists() else b""
    if len(new := found.after(old)) > MAX_FILE_BYTES:
        raise BadInput(f"the files hold more than {format_size(MAX_FILE_BYTES)}")
    if old and (mode := source.stat().st_mode) & 0o044 & ~found.shared:
        source.chmod(mode & (~0o044 | found.shared))
    if new == old:
        _touch(source)
    else:
        _replace(source, old, new, found)


def _replace(source: Path, old: bytes, new: bytes, found: Gathered) -> None:
    """Text that does not fit gives way to the old again, whose state lasts while this is open."""
    opener = partial(os.open, mode=0o600 | found.shared)
    with _prefilling(source.parent), open(source, "wb", opener=opener) as file:
        file.write(new)
        file.flush()
        try:
            os.close(os.dup(file.fileno()))
        except OSError as error:
            if not old or error.errno not in (errno.EMSGSIZE, errno.EDQUOT):
                raise
            cause = cause_in(source.parent, "error") or describe(error)
            file.truncate(file.seek(0))
            file.write(old)
            largest = max(found.sections, key=lambda path: len(found.sections[path].text))
            raise Failed(f"{cause} (the largest file is {printable(str(largest))})") from None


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
