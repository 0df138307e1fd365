"""`kvfs unmount`. After an upgrade, the daemon that it stops may report less than this one does."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import click

from kvfs.cli.client import printable, report, require_mount
from kvfs.daemon import mounts
from kvfs.errors import Failed
from kvfs.names import OVERVIEW, STATS
from kvfs.processes import has_ended, pid_namespace


def unmount(directory: Path, timeout: float) -> None:
    require_mount(directory)
    asks: list[str] = []
    if not mounts.is_dead(directory):
        deadline = time.monotonic() + timeout
        if _wait_for(directory, "pending_asks", "Answering", deadline):
            asks = report(directory, OVERVIEW)["asks"]
        if left := _wait_for(directory, "remote_pending_uploads", "Uploading", deadline):
            message = f"{left} blobs were not uploaded: touch their sources after the next mount"
            click.echo(message, err=True)
        stats, here = report(directory, STATS), pid_namespace()
        if stats.get("pid_namespace", here) == here:  # or else it stops when it is detached
            with suppress(ProcessLookupError):
                os.kill(stats["pid"], signal.SIGTERM)
            while not has_ended(stats["pid"]):  # conda's Python has no pidfd to wait on
                time.sleep(0.01)
    if mounts.filesystem_at(directory) == mounts.FILESYSTEM:
        error = mounts.detach(directory)
        if mounts.filesystem_at(directory) == mounts.FILESYSTEM:
            raise Failed(error)
    if asks:
        for ask in asks:
            click.echo(f"{printable(ask)} was not answered", err=True)
        raise Failed("unmounted after the timeout: write those asks again after the next mount")


def _wait_for(directory: Path, counter: str, activity: str, deadline: float) -> int:
    """Wait for one of the daemon's counts to reach zero. Returns what is left."""

    def pending() -> int:
        return int(report(directory, STATS).get(counter, 0))

    if not (left := pending()):
        return 0
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console, total = Console(stderr=True), left
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=console, disable=not console.is_terminal) as progress:
        bar = progress.add_task(activity, total=total)
        while left and time.monotonic() < deadline:
            time.sleep(0.1)
            total = max(total, left := pending())
            progress.update(bar, total=total, completed=total - left)
    return left
