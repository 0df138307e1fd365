"""Mount points, as the kernel lists them. `os.path.ismount` denies one whose daemon has died."""

import errno
import os
import re
import shutil
import subprocess
import time
from pathlib import Path

from kvfs.errors import CannotStart, describe

FILESYSTEM = "fuse.kvfs"


def resolve(directory: str) -> Path:
    """The absolute path, found without needing the mount to answer."""
    return Path(os.path.realpath(directory))


def filesystem_at(directory: Path) -> str | None:
    found = None
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        fields = line.split()
        point = re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), fields[4])
        if point == os.fsencode(directory):
            found = fields[fields.index(b"-", 6) + 1].decode()
    return found


def mount_around(path: Path) -> Path:
    """The kvfs mount point that a path is in, or else the path."""
    return next((p for p in (path, *path.parents) if filesystem_at(p) == FILESYSTEM), path)


def is_dead(directory: Path) -> bool:
    try:
        os.statvfs(directory)  # unlike stat, never answered from the kernel's cache
    except OSError as error:
        return error.errno in (errno.ENOTCONN, errno.ECONNABORTED)
    return False


def detach(directory: Path) -> str:
    """Unmount without waiting for the mount's users. Returns the error, if any."""
    command = ["fusermount3", "-u", "-z", "--", str(directory)]
    return subprocess.run(command, capture_output=True, text=True).stderr.strip()


def prepare_mount_point(directory: Path, *, allow_other: bool) -> None:
    if shutil.which("fusermount3", path=f"{os.environ.get('PATH', '')}:{os.defpath}") is None:
        raise CannotStart("fusermount3 is missing: install the fuse3 package")
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        raise CannotStart(
            "no access to /dev/fuse: run modprobe fuse, or give the container --device /dev/fuse"
        )
    if os.getuid() != 0 and not os.path.exists("/etc/mtab"):  # fusermount3 could not unmount
        raise CannotStart("/etc/mtab is missing: as root, run ln -s /proc/self/mounts /etc/mtab")
    if allow_other and os.getuid() != 0 and not _others_allowed():
        raise CannotStart("--allow-other is not permitted: add user_allow_other to /etc/fuse.conf")
    if filesystem_at(directory) == FILESYSTEM and is_dead(directory):
        time.sleep(0.2)  # the dead daemon's fusermount3 may be about to do it
        detach(directory)
    if kind := filesystem_at(directory):
        raise CannotStart(f"{directory} is busy ({kind} is mounted there): unmount it first")
    try:
        if os.listdir(directory):
            raise CannotStart(f"{directory} is not empty: choose an empty directory")
    except OSError as error:
        raise CannotStart(
            f"cannot mount on {directory} ({describe(error)}): make an empty directory there"
        ) from None
    if not os.access(directory, os.W_OK):
        raise CannotStart(f"{directory} is not yours to mount on: chown it, or choose another")


def _others_allowed() -> bool:
    conf = Path("/etc/fuse.conf")
    return os.access(conf, os.R_OK) and "user_allow_other" in conf.read_text().splitlines()
