import itertools
import os
import time

import pytest

from kvfs.engine import cores
from kvfs.engine.cores import Pace, threads_beside, usable_cores

CPU = "sys/devices/system/cpu"
PAIRS = {
    f"{CPU}/cpu{n}/topology/core_cpus_list": f"{n // 2 * 2}-{n // 2 * 2 + 1}" for n in range(8)
}
INTEL = PAIRS | {"sys/devices/cpu_atom/cpus": "8-11,12"}
ARM = {
    f"{CPU}/cpu{n}/cpu_capacity": size
    for n, size in enumerate(["400"] * 4 + ["870"] * 3 + ["1024"])
}
V2 = {"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/b/cpu.max": "max 100000"}
V1 = {
    "proc/self/cgroup": "2:cpu,cpuacct:/a",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
}


@pytest.mark.parametrize(
    ("files", "cpus", "count"),
    [
        ({}, range(6), 6),
        (PAIRS, range(8), 4),
        (INTEL, range(13), 4),
        (INTEL, range(8, 13), 5),
        (ARM, range(8), 4),
        (V2, range(8), 8),
        (V2 | {"sys/fs/cgroup/a/cpu.max": "250000 100000"}, range(8), 2),
        (V2 | {"sys/fs/cgroup/cpu.max": "50000 100000"}, range(8), 1),
        (V1 | {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "300000"}, range(8), 3),
        (V1 | {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "-1"}, range(8), 8),
    ],
)
def test_the_default_is_the_strong_cores_within_the_quota(tmp_path, files, cpus, count):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert usable_cores(set(cpus), tmp_path) == count


def test_threads_make_room_for_other_programs_down_to_half():
    assert [threads_beside(others, 2, 2) for others in (0.1, 0.7, 2)] == [2, 1, 1]
    assert [threads_beside(others, 16, 8) for others in (1, 8, 10, 16)] == [8, 8, 6, 4]


@pytest.mark.parametrize(
    ("lately", "glances", "machine", "threads"),
    [(2, [2, 1, 0], 2, 2), (2, [1], 2, 1), (0, [1], 2, 1), (0, [30], 64, 2), (2, [30], 64, 1)],
)
def test_after_a_pause_those_who_run_now_count(monkeypatch, lately, glances, machine, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1})
    monkeypatch.setattr(os, "cpu_count", lambda: machine)
    monkeypatch.setattr(Pace, "_others_seconds", lambda pace: lately * time.monotonic())
    monkeypatch.setattr(cores, "_others_running", itertools.cycle(glances).__next__)
    pace = Pace(2)
    time.sleep(0.01)
    with pace.step(0) as chosen:
        assert chosen == threads


@pytest.mark.parametrize(("seconds", "threads"), [(0.01, 1), (1, 2)])
def test_a_long_step_waits_longer_for_others_to_finish(monkeypatch, seconds, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1})
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    monkeypatch.setattr(cores, "_others_running", iter([1] * 100 + [0]).__next__)
    with Pace(2).step(seconds) as chosen:
        assert chosen == threads
