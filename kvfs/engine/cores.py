"""How many threads to compute with. They go in lockstep, so one slow thread slows all."""

import os
from collections.abc import Iterator, Set
from pathlib import Path

_CPUS = "sys/devices/system/cpu"


def usable_cores(cpus: Set[int] | None = None, root: Path = Path("/")) -> int:
    """One for each performance core that this process may use, within its cgroup's quota."""
    cpus = os.sched_getaffinity(0) if cpus is None else cpus
    capacities = {cpu: int(_read(root / _CPUS / f"cpu{cpu}/cpu_capacity") or 1) for cpu in cpus}
    # ARM rates its cores, and Intel lists its efficient ones.
    strong = {cpu for cpu in cpus if capacities[cpu] > 0.6 * max(capacities.values())}
    strong = strong - _listed(_read(root / "sys/devices/cpu_atom/cpus")) or strong
    cores = {_read(root / _CPUS / f"cpu{cpu}/topology/core_cpus_list") or cpu for cpu in strong}
    return max(1, min([len(cores), *_quotas(root)]))


def _quotas(root: Path) -> Iterator[int]:
    """In whole cores, of this process's cgroups and those above them, in either version."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers == "" or "cpu" in controllers.split(","):
            for group in Path(path), *Path(path).parents:
                at = root / "sys/fs/cgroup" / controllers / group.relative_to("/")
                files = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"
                words = " ".join(_read(at / name) for name in files).split()
                if words and words[0].isdecimal():
                    yield int(words[0]) // int(words[1])


def _listed(text: str) -> set[int]:
    """From the kernel's form, like 0-3,8."""
    spans = ([*map(int, span.split("-"))] for span in text.split(",") if span)
    return {cpu for span in spans for cpu in range(span[0], span[-1] + 1)}


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
