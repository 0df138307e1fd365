"""The cache directory when none is given, and carrying over the one that kvfs 0.1.0 chose.

It holds users' only copy of their files, so it belongs with state, which no cleaner empties.
"""

import errno
import os
import shutil
from pathlib import Path
from typing import NamedTuple

import platformdirs

from kvfs.daemon.cache_dir import DATABASE, lock
from kvfs.errors import CannotStart, describe


class _Places(NamedTuple):
    old: Path
    new: Path
    # Between filesystems the files are copied, staged once they are whole, and then retired.
    copying: Path
    staged: Path
    retired: Path

    @property
    def are_in_old(self) -> bool:
        return (self.old / DATABASE).exists() and not (self.new / DATABASE).exists()

    @property
    def are_staged(self) -> bool:
        """Until the old directory has been retired, it may still be changed."""
        left = self.retired.exists() or not (self.old / DATABASE).exists()
        return left and self.staged.exists() and not (self.new / DATABASE).exists()


def current() -> Path:
    """Where the files are now. Changes nothing."""
    at = _places()
    return (at.staged if at.are_staged else at.old if at.are_in_old else at.new).resolve()


def carry_over() -> Path:
    """Returns the default directory. At every step, one whole copy is where this finds it."""
    at = _places()
    try:
        if at.are_in_old and not at.are_staged:
            held = lock(at.old)
            try:
                if at.are_in_old:  # unless whoever had the lock has done it
                    _move(at)
            finally:
                os.close(held)
        if at.are_staged:
            _rename(at.staged, at.new)
        if at.retired.exists() and (at.new / DATABASE).exists() and not at.staged.exists():
            shutil.rmtree(at.retired)
    except OSError as error:
        raise CannotStart(
            f"cannot move {at.old} to {at.new} ({describe(error)}): move it yourself, or keep it "
            "where it is with --cache-dir"
        ) from None
    return at.new.resolve()


def _places() -> _Places:
    old, new = platformdirs.user_cache_path("kvfs"), platformdirs.user_state_path("kvfs").resolve()
    copying, staged = new.with_name("kvfs.copying"), new.with_name("kvfs.staged")
    return _Places(old, new, copying, staged, old.with_name("kvfs.retired"))


def _move(places: _Places) -> None:
    old, new, copying, staged, retired = places
    new.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if new.exists():
        new.rmdir()  # fails unless it is empty, before anything has changed
    if old.is_symlink():  # its owner has chosen where the files are
        new.symlink_to(old.resolve())
        _sync(new.parent)
        old.unlink()
        return
    if os.path.ismount(old):
        raise OSError(errno.EBUSY, "it is a mount point")
    try:
        _rename(old, new)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        _copy(old, copying)
        shutil.rmtree(staged, ignore_errors=True)
        _rename(copying, staged)
        _rename(old, retired)


def _copy(old: Path, copy: Path) -> None:
    shutil.rmtree(copy, ignore_errors=True)
    try:
        copy.mkdir(mode=0o700)
        shutil.copytree(old, copy, symlinks=True, dirs_exist_ok=True)
    except OSError as error:
        shutil.rmtree(copy, ignore_errors=True)
        # copytree gathers a failure for each file, and the first says it all.
        raise OSError(error.args[0][0][2]) if isinstance(error, shutil.Error) else error from None
    os.sync()


def _rename(origin: Path, target: Path) -> None:
    origin.rename(target)
    _sync(target.parent)


def _sync(directory: Path) -> None:
    fd = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
