"""The copy's state machine, on the calls that scripts/record_traces.py saw real tools make."""

import json
import random
from pathlib import Path

import pytest

from kvfs.names import IN_PREFIX, SOURCES
from kvfs.namespace.copying import QUIET_SECONDS, Act, Call, Copy, Phase
from kvfs.processes import Process

TRACES = json.loads((Path(__file__).parents[1] / "fixtures/traces.json").read_text())


def replay(trace, *, pids=True):
    """Each call, with the states before and after it."""
    copy = Copy()
    for step, line in enumerate(trace):
        act, name, pid, program = line.split("|")
        process = Process(int(pid), program) if pids else Process(0, "")
        call = Call(Act(act), name, process, step / 1000)
        yield copy, call, (copy := copy.after(call))


@pytest.mark.parametrize("tool", TRACES["copies"])
def test_a_copier_is_suspected_by_its_source_meets_no_name_and_is_proven(tool):
    steps = list(replay(TRACES["copies"][tool]))
    (source,) = (
        n
        for n, (_, call, _) in enumerate(steps)
        if call.name in SOURCES and call.act in (Act.CREATE, Act.WRITE)
    )
    assert all(after.going for _, _, after in steps[source:-1])
    for before, call, _ in steps[source:]:
        if call.name in set(IN_PREFIX) - before.brought and call.process.pid == before.maker:
            assert before.hides(call.name, call.process.pid) or call.process.name in (
                "rclone",
                "rsync",
            )
    last = steps[-1][2]
    assert last.proven and last.brings_state
    assert not any(last.hides(name, 99) for name in IN_PREFIX)


@pytest.mark.parametrize("tool", TRACES["copies"])
def test_pid_0_is_never_merely_suspected(tool):
    phases = {after.phase for _, _, after in replay(TRACES["copies"][tool], pids=False)}
    assert phases == {Phase.ENDED, Phase.PROVEN}


@pytest.mark.parametrize("pids", [True, False])
@pytest.mark.parametrize("script", TRACES["scripts"])
def test_an_ordinary_script_is_not_suspected(script, pids):
    assert {after.phase for _, _, after in replay(TRACES["scripts"][script], pids=pids)} == {
        Phase.ENDED
    }


def test_whatever_the_calls_only_evidence_proves_and_quiet_ends_all_hiding():
    rng, names = random.Random(0), ["", "ask", "answer", "notes", *SOURCES, *IN_PREFIX]
    processes = [Process(0, ""), Process(1, "script"), Process(2, "cp"), Process(3, "tar")]
    for _ in range(2000):
        copy, evidence = Copy(), False
        for step in range(12):
            call = Call(rng.choice(list(Act)), rng.choice(names), rng.choice(processes), step)
            copy, evidence = copy.after(call), evidence or call.act is Act.PROVE
            assert evidence or not copy.proven
            assert copy.is_over(step + QUIET_SECONDS + 1e-9, lambda pid: False)
            assert not any(copy.ended().hides(n, p.pid) for n in IN_PREFIX for p in processes)
