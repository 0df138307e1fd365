"""Reading a running daemon's reports through its mount."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from kvfs.daemon.mounts import FILESYSTEM, filesystem_at, mount_around
from kvfs.errors import BadInput
from kvfs.names import CONTROL, STATUS


def require_mount(directory: Path) -> None:
    if filesystem_at(directory) != FILESYSTEM:
        raise BadInput(f"kvfs is not mounted on {directory}")


def require_inside(path: Path) -> None:
    if filesystem_at(mount_around(path)) != FILESYSTEM:
        raise BadInput(f"{path} is not in a kvfs mount")


def cause_in(prefix: Path, about: str, words: str = "") -> str | None:
    """What `status` says of a file whose name begins so."""
    with suppress(OSError):
        for line in (prefix / STATUS).read_text(errors="replace").splitlines():
            if line.startswith(about) and words in line:
                return printable(line.partition(": ")[2] or line)
    return None


def report(directory: Path, name: str) -> Any:
    return json.loads((directory / CONTROL / name).read_bytes())


def printable(name: str) -> str:
    """A user's name, which must not steer the terminal."""
    return "".join(c if c.isprintable() else "\N{REPLACEMENT CHARACTER}" for c in name)
