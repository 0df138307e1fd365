"""Reading a running daemon's reports through its mount."""

import json
from pathlib import Path
from typing import Any

from kvfs.daemon.mounts import FILESYSTEM, filesystem_at
from kvfs.errors import BadInput
from kvfs.names import CONTROL


def require_mount(directory: Path) -> None:
    if filesystem_at(directory) != FILESYSTEM:
        raise BadInput(f"kvfs is not mounted on {directory}")


def report(directory: Path, name: str) -> Any:
    return json.loads((directory / CONTROL / name).read_bytes())


def printable(name: str) -> str:
    """A user's name, which must not steer the terminal."""
    return "".join(c if c.isprintable() else "\N{REPLACEMENT CHARACTER}" for c in name)
