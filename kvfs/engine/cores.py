"""How many threads to compute with. They go in lockstep, so one slow thread slows all."""

import math
import os
import time
from collections.abc import Iterator, Set
from contextlib import contextmanager
from pathlib import Path

from kvfs.processes import read_file

_WINDOW_SECONDS = 0.1  # the kernel counts in hundredths
_PAUSE_SECONDS = 0.005  # by then the engine's own threads have stopped spinning
_GLANCE_SECONDS = 0.0002
_LOOK_SECONDS, _LOOK_SHARE = 0.01, 0.1  # a long step has more to lose by a wrong count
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


class Pace:
    """How many of `most` threads would each have a processor to itself now.

    While the engine works, that follows from the time that others have had lately. After a pause
    they may have just begun or just ended, so it looks at who is running.
    """

    def __init__(self, most: int) -> None:
        self._most = self._threads = most
        self._cpus = {f"cpu{cpu}" for cpu in os.sched_getaffinity(0)}
        self._last = time.monotonic(), self._others_seconds()
        self._worked = -math.inf

    @contextmanager
    def step(self, seconds: float) -> Iterator[int]:
        """`seconds` is how long it is expected to take, or 0."""
        paused = time.monotonic() - self._worked > _PAUSE_SECONDS
        if self._most > 1 and (paused or time.monotonic() - self._last[0] >= _WINDOW_SECONDS):
            before, self._last = self._last, (time.monotonic(), self._others_seconds())
            others = (self._last[1] - before[1]) / (self._last[0] - before[0])
            self._threads = self._look(others, seconds) if paused else self._beside(others)
        yield self._threads
        self._worked = time.monotonic()

    def _look(self, lately: float, seconds: float) -> int:
        """One clear glance will do, since the request's own caller runs for a moment too."""
        # The kernel counts those who run on any processor, which may not be ours.
        others = math.inf if len(self._cpus) == os.cpu_count() else lately
        for _ in range(round(max(_LOOK_SECONDS, _LOOK_SHARE * seconds) / _GLANCE_SECONDS)):
            if self._beside(others := min(others, _others_running())) == self._most:
                break
            time.sleep(_GLANCE_SECONDS)
        return self._beside(others)

    def _beside(self, others: float) -> int:
        return threads_beside(others, len(self._cpus), self._most)

    def _others_seconds(self) -> float:
        """The time that other programs have had on our processors."""
        rows = (line.split() for line in _read(Path("/proc/stat")).splitlines())
        ticks = sum(sum(map(int, row[1:4])) for row in rows if row[0] in self._cpus)
        return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()


def threads_beside(others: float, cpus: int, most: int) -> int:
    """`others` is how many processors other programs keep busy. Half is ours however many."""
    return max(min(round(cpus - others), most), (most + 1) // 2)


def _others_running() -> int:
    """How many other threads are running now, or ready to."""
    return int(read_file("/proc/loadavg").split()[3].partition("/")[0]) - 1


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
    return read_file(str(path)).strip()
