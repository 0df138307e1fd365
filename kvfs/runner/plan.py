"""Where a job's state comes from. Pure: needs neither a model nor a store."""

from collections.abc import Collection
from typing import NamedTuple

from kvfs.store.keys import chunk_start


class Resident(NamedTuple):
    """A sequence in the context that starts like the job."""

    sequence: int
    shared: int
    live: bool  # idle, and ends where the sharing does, so it can simply go on


class Plan(NamedTuple):
    """Take `kept` tokens from the donor, read chunks up to `resume`, and compute from there."""

    donor: int | None
    kept: int
    resume: int
    checkpoint: bool  # whether the one at `resume` has to be read
    known: int  # how many tokens had been seen before, usable or not


def plan_reuse(
    limit: int, residents: Collection[Resident], stored: int, checkpoints: Collection[int] | None
) -> Plan:
    """Resume as late as possible, but not after `limit`.

    `stored` is how far chunks reach. `checkpoints` is None if the model needs none.
    """
    best = max(residents, key=lambda resident: (resident.shared, resident.live), default=None)
    shared = best.shared if best else 0
    known = max(shared, stored)
    resume = min(known, limit)
    if checkpoints is not None:
        resume = max((position for position in checkpoints if position <= resume), default=0)
        if live := [r for r in residents if r.live and max(resume, 1) <= r.shared <= limit]:
            best = max(live, key=lambda resident: resident.shared)
            return Plan(best.sequence, best.shared, best.shared, False, known)
    # Reading starts at a chunk's border, or a full context could lack cells for the overlap.
    kept = resume if shared >= resume else chunk_start(shared)
    donor = best.sequence if best and kept else None
    return Plan(donor, kept, resume, checkpoints is not None and resume > 0, known)
