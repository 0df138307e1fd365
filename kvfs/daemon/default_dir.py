"""The cache directory when none is given, and carrying over the one that kvfs 0.1.0 chose.

It holds users' only copy of their files, so it belongs with state, which no cleaner empties.
"""

import errno
import os
import shutil
from pathlib import Path

import platformdirs

from kvfs.daemon.cache_dir import DATABASE, lock
from kvfs.errors import CannotStart, describe


def current() -> Path:
    """Where the files are now. Changes nothing."""
    old, new = _places()
    return (old if _is_waiting(old, new) else new).resolve()


def carry_over() -> Path:
    """Returns the default directory. At every step, one whole copy is where this finds it."""
    old, new = _places()
    new = new.resolve()
    staged, retired = new.with_name("kvfs.arriving"), old.with_name("kvfs.leaving")
    try:
        if _is_waiting(old, new) and not retired.exists():
            held = lock(old)
            try:
                if _is_waiting(old, new):  # unless whoever had the lock has done it
                    _move(old, new, staged, retired)
            finally:
                os.close(held)
        if retired.exists() and staged.exists():
            _rename(staged, new)
        if retired.exists() and (new / DATABASE).exists():
            shutil.rmtree(retired)
    except OSError as error:
        raise CannotStart(
            f"cannot move {old} to {new} ({describe(error)}): move it yourself, or keep it where "
            "it is with --cache-dir"
        ) from None
    return new.resolve()


def _places() -> tuple[Path, Path]:
    return platformdirs.user_cache_path("kvfs"), platformdirs.user_state_path("kvfs")


def _is_waiting(old: Path, new: Path) -> bool:
    return (old / DATABASE).exists() and not (new / DATABASE).exists()


def _move(old: Path, new: Path, staged: Path, retired: Path) -> None:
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
        _copy(old, staged)
        _rename(old, retired)


def _copy(old: Path, staged: Path) -> None:
    shutil.rmtree(staged, ignore_errors=True)
    try:
        staged.mkdir(mode=0o700)
        shutil.copytree(old, staged, symlinks=True, dirs_exist_ok=True)
    except OSError as error:
        shutil.rmtree(staged, ignore_errors=True)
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
