"""`kvfs unmount`."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import click

from kvfs.cli.client import report, require_mount
from kvfs.daemon import mounts
from kvfs.errors import Failed
from kvfs.prefixes.names import STATS
from kvfs.processes import has_ended


def unmount(directory: Path, timeout: float) -> None:
    require_mount(directory)
    if not mounts.is_dead(directory):
        _wait_for_uploads(directory, timeout)
        daemon = report(directory, STATS)["pid"]
        with suppress(ProcessLookupError):
            os.kill(daemon, signal.SIGTERM)
        while not has_ended(daemon):  # conda's Python has no pidfd to wait on
            time.sleep(0.01)
    if mounts.filesystem_at(directory) == mounts.FILESYSTEM:
        error = mounts.detach(directory)
        if mounts.filesystem_at(directory) == mounts.FILESYSTEM:
            raise Failed(error)


def _wait_for_uploads(directory: Path, timeout: float) -> None:
    def pending() -> int:
        return int(report(directory, STATS)["remote_pending_uploads"])

    if not (left := pending()):
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console, deadline, total = Console(stderr=True), time.monotonic() + timeout, left
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=console, disable=not console.is_terminal) as progress:
        bar = progress.add_task("Uploading", total=total)
        while left and time.monotonic() < deadline:
            time.sleep(0.1)
            total = max(total, left := pending())
            progress.update(bar, total=total, completed=total - left)
    if left:
        click.echo(
            f"{left} blobs were not uploaded: touch their sources after the next mount", err=True
        )
