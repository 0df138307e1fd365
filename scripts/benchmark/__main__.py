"""Runs the measurements and prints them as a Markdown table."""

import argparse
import os
import sys
from dataclasses import fields
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmark import (
    agent,
    calling,
    crowd,
    drafts,
    moving,
    prefill,
    responsiveness,
    serving,
    shell,
    steps,
    swapping,
)
from benchmark.chart import chart
from benchmark.common import Bench
from harness import BUILD
from kvfs.engine.child import JEMALLOC, jemalloc_helps
from kvfs.engine.cores import usable_cores

MEASUREMENTS = {
    measure.__name__.replace("_", "-"): measure
    for measure in (
        *(drafts.whole, drafts.drafts, steps.steps, shell.labels, shell.command),
        *(agent.agent, agent.agent_long, agent.agent_hybrid),
        *(
            serving.comeback,
            serving.generation,
            serving.neighbour,
            serving.overhead,
            serving.interrupt,
        ),
        *(prefill.cold_prefill, prefill.disk, prefill.remote),
        *(swapping.swap, swapping.sleep, calling.tools),
        *(moving.restore, moving.copies, moving.memory),
        *(crowd.crowd, crowd.conversations, responsiveness.responsiveness),
    )
}
# These fill their model's context or the memory already, or have no size.
_FIXED = {"agent", "overhead", "memory", "interrupt", "responsiveness", "swap", "sleep", "tools"}
_FIXED |= {"whole", "drafts", "steps", "labels", "command"}
_FORMS = {
    "lead": ("{:.2f}x", "at least {:g}x"),
    "within": ("{:.2f}x the cost", "at most {:g}x"),
    "limit": ("{:+.3g} {unit}", "under {:g} {unit}"),
}


def amount(value, unit):
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def line(row):
    result, target = _FORMS[row.kind]
    peer = f"{row.peer}: {amount(row.theirs, row.unit)}" if row.peer else ""
    goal = "" if row.target is None else target.format(row.target, unit=row.unit)
    cells = row.measure, amount(row.ours, row.unit), peer, result.format(row.ratio, unit=row.unit)
    return f"| {' | '.join(cells)} | {goal}{', **missed**' * (row.met is False)} |"


def main():
    parser = argparse.ArgumentParser("scripts/bench", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(MEASUREMENTS)} (default: all)")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--repeats", type=int, default=3, help="quick measurements take a multiple")
    parser.add_argument(
        "--seeds", type=int, nargs="+", default=[101, 102, 103], help="of the traffic"
    )
    parser.add_argument("--scale", type=int, default=1, help="multiply the sizes that can grow")
    parser.add_argument(
        "--models", nargs="+", default=["smollm2", "smollm2-360m"], help="to draft on"
    )
    parser.add_argument("--ngrams", nargs="+", help="the peer's settings to try (default: all)")
    parser.add_argument("--chart", type=Path, help="draw the whole conversations in this SVG file")
    options = parser.parse_args()
    if unknown := set(options.names) - set(MEASUREMENTS):
        parser.error(f"no such measurement: {', '.join(unknown)}")
    rows = []
    for name in options.names or [n for n in MEASUREMENTS if options.scale == 1 or n not in _FIXED]:
        print(name, flush=True)
        with TemporaryDirectory(dir=BUILD) as root:
            settings = {f.name: getattr(options, f.name) for f in fields(Bench)[1:]}
            bench = Bench(Path(root), **settings)
            for row in MEASUREMENTS[name](bench):
                rows.append(row)
                print(" ", line(row), flush=True)
    print("\n| Measure | kvfs | Against | Result | Target |\n|---|---|---|---|---|")
    print(*map(line, rows), sep="\n")
    if options.chart:
        options.chart.write_text(chart(rows))
    sys.exit(any(row.met is False for row in rows))


if "LD_PRELOAD" not in os.environ and jemalloc_helps():  # so that the floor has kvfs's allocator
    os.execve(sys.executable, sys.orig_argv, os.environ | {"LD_PRELOAD": JEMALLOC})
main()
