"""`kvfs status`."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from kvfs.cli.client import printable, report, require_mount
from kvfs.cli.sharing import Branch, sharing_tree
from kvfs.names import OVERVIEW
from kvfs.sizes import format_size

_MOST_BARS = 6
_FEWEST_ROWS = 8
_COLOURS = {"ready": "green", "partial": "yellow", "prefilling": "cyan", "error:": "red"}


def show(directory: Path, *, watch: bool, everything: bool) -> None:
    require_mount(directory)
    console = Console(highlight=False, width=None if sys.stdout.isatty() else 10_000)

    def draw() -> RenderableType:
        fits = console.is_terminal and not everything
        return _page(report(directory, OVERVIEW), console.height if fits else None)

    if not watch:
        return console.print(draw())
    with suppress(KeyboardInterrupt), Live(console=console, auto_refresh=False) as live:
        while True:
            started = time.monotonic()
            live.update(draw(), refresh=True)
            time.sleep(max(0.5, 4 * (time.monotonic() - started)))  # a big mount is slow to list


def print_json(directory: Path) -> None:
    require_mount(directory)
    overview = report(directory, OVERVIEW)
    for prefix in overview["prefixes"]:
        prefix["bytes"] = sum(size for _, _, size in prefix.pop("blobs"))
    print(json.dumps(overview, indent=2))


def _page(overview: dict[str, Any], height: int | None) -> RenderableType:
    summary, work = _summary(overview), _work(overview["work"])
    rows = height and max(height - summary.row_count - work.row_count - 6, _FEWEST_ROWS)
    parts = [summary, work] if work.row_count else [summary]
    return Group(
        *(piece for part in parts for piece in (part, "")), _tree(overview["prefixes"], rows)
    )


def _summary(overview: dict[str, Any]) -> Table:
    models, stats = overview["models"], overview["stats"]
    quota, used = stats["quota_bytes"], stats["used_bytes"]
    reused, computed = stats["reused_tokens"], stats["computed_tokens"]
    lines = [
        *(("" if n else "Model", _model(*item)) for n, item in enumerate(models.items())),
        (
            "Quota",
            f"{format_size(used)} of {format_size(quota)} ({used / (quota or 1):.0%}): "
            f"{format_size(overview['pinned_bytes'])} pinned",
        ),
        (
            "Hits",
            f"{reused / (reused + computed or 1):.0%}: {reused:,} tokens reused, "
            f"{computed:,} computed, {stats['generated_tokens']:,} generated",
        ),
    ]
    if stats["evicted_chunks"] or stats["corrupt_chunks"]:
        lines.append(
            ("Lost", "{evicted_chunks:,} evicted, {corrupt_chunks:,} damaged".format(**stats))
        )
    if overview["remote"]:
        down, up = (format_size(stats[f"remote_{way}_bytes"]) for way in ("fetched", "uploaded"))
        counts = "{remote_hits:,} hits, {remote_errors:,} errors".format(**stats)
        queued = stats["remote_pending_uploads"]
        lines.append(("Remote", f"{counts}, {down} fetched, {up} uploaded, {queued:,} queued"))
    table = Table.grid(Column(style="bold", no_wrap=True), Column(), padding=(0, 1))
    for label, text in lines:
        table.add_row(label, Text(text))
    return table


def _model(name: str, model: dict[str, Any]) -> str:
    state = "loaded" if model["loaded"] else "not loaded" if model["configured"] else "left behind"
    parts = [
        format_size(model["bytes"]),
        state,
        model["default"] and "default",
        model["context_size"] and f"context {model['context_size']:,}",
        model["mode"],
        model["notice"],
        model["error"] and f"error: {model['error']}",
    ]
    return printable(f"{name}: {', '.join(filter(None, parts))}")


def _work(work: list[dict[str, Any]]) -> Table:
    table = Table.grid(Column(no_wrap=True, max_width=32), padding=(0, 2))
    for job in sorted(work, key=lambda job: not job["done"])[:_MOST_BARS]:
        progress = f"{job['done']:,}/{job['total']:,}"
        if job["generated"]:
            progress = f"generated {job['generated']:,}"
        bar = ProgressBar(job["total"] or 1, job["done"], width=24)
        table.add_row(Text(printable(job["name"])), bar, progress)
    if len(work) > _MOST_BARS:
        table.add_row(Text(f"and {len(work) - _MOST_BARS:,} more", "dim"))
    return table


def _tree(prefixes: list[dict[str, Any]], rows: int | None) -> RenderableType:
    if not prefixes:
        return Text("No prefixes yet: make a directory and write a prompt file in it.", "dim")
    table = Table(
        Column("Prefix", no_wrap=True, max_width=30 if rows else None),
        Column("Tokens", justify="right", min_width=6),
        Column("Own", justify="right", min_width=6),
        Column("State", no_wrap=True, max_width=28 if rows else None),
        box=None,
        pad_edge=False,
    )
    for row in tree_rows(sharing_tree(prefixes), rows):
        table.add_row(*row)
    return table


def tree_rows(
    branches: list[Branch], room: int | None, indent: str | None = None
) -> Iterator[tuple[Any, ...]]:
    """The most recently used first, in at most `room` rows."""
    room = room or sys.maxsize
    for number, branch in enumerate(branches):
        after = len(branches) - number - 1
        last = not after or room == 1
        guide = "" if indent is None else indent + ("└─ " if last else "├─ ")
        if room == 1 and after:
            rest = branches[number:]
            label = Text(f"{guide}{sum(other.count for other in rest):,} more (--all)", "dim")
            yield label, "", format_size(sum(other.total for other in rest))
            return
        if prefix := branch.prefix:
            state = Text(prefix["state"], _COLOURS.get(prefix["state"].split()[0], ""))
            state.append(", pinned" if prefix["pinned"] else "")
            name = Text(guide + printable(prefix["path"]))
            rows = [(name, f"{prefix['tokens']:,}", format_size(branch.size), state)]
        else:
            share = room - 1 - min(after, room // 2)  # leave the others some rows
            label = Text(f"{guide}shared by {branch.count:,}", "dim")
            size = format_size(branch.size if share > 0 else branch.total)
            rows = [(label, "", size, Text())]
            if share > 0:
                below = "" if indent is None else indent + ("   " if last else "│  ")
                rows += tree_rows(branch.children, share, below)
        room -= len(rows)
        yield from rows
