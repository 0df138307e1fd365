"""Where to place checkpoints, and which to keep. Pure functions of token positions.

A checkpoint can take 140 MB, so there are few. They form a ladder whose gaps double going back
from the end: an edit D tokens before the end then replays at most D + 256 tokens before it.
"""

from bisect import bisect_left
from collections.abc import Collection, Sequence
from typing import NamedTuple

# Appended text can change the last tokens, and generating needs one token to decode. So a
# checkpoint stands this far before the point that it serves.
MARGIN = 4
# Replaying this many tokens is cheaper than another checkpoint.
NEAR = 8
FIRST_GAP = 256
# Tomorrow's conversation differs from today's first request within about this much of its end.
OPENING_SPAN = 1024
# Other agents and other projects part from an opening anywhere. A long one has 8 wider gaps.
WIDEST_GAP = 2048
_OPENING_GAPS = 8


class Placement(NamedTuple):
    keep: set[int]
    write: list[int]  # the part of `keep` that is new, in order


def most_checkpoints(length: int) -> int:
    return 16 + _OPENING_GAPS + 2 * (length // 40_000).bit_length()


def ladder(final: int) -> list[int]:
    rungs, gap = [], FIRST_GAP
    while final > 0:
        rungs.append(final)
        final, gap = final - gap, 2 * gap
    return rungs


def through_opening(opening: int, stored: Collection[int], resume: int) -> list[int]:
    """As few positions as keep the gaps in an opening narrow, stored ones where they serve."""
    gap, found, at = max(WIDEST_GAP, opening // _OPENING_GAPS), [], 0
    while at + gap < opening:
        within = [position for position in stored if at < position <= at + gap]
        if at + gap >= resume:
            within.append(at + gap)
        # What lies before `resume` cannot be had any more, and the next comes closest.
        found.append(at := max(within) if within else min(p for p in (*stored, resume) if p > at))
    return found


def branch_point(parting: int, existing: Collection[int]) -> int:
    """The checkpoint that serves prompts which part after `parting` tokens."""
    near = (position for position in existing if parting - NEAR <= position <= parting)
    return max(near, default=parting - MARGIN)


def thin(positions: Collection[int], length: int, required: Collection[int]) -> set[int]:
    """The required positions, and as few others as keep the ladder's bound."""
    ordered = sorted({0, *positions})
    floors = sorted({0, *required})
    kept, upper = set(), floors[-1]
    while upper > 0:
        kept.add(upper)
        widest = length - upper + FIRST_GAP
        lowest = max(upper - widest, floors[bisect_left(floors, upper) - 1])
        # Where the bound cannot be met, the next position down comes closest.
        upper = ordered[min(bisect_left(ordered, lowest), bisect_left(ordered, upper) - 1)]
    return kept


def place(
    stored: Collection[int],
    resume: int,
    length: int,
    final: int,
    anchors: Sequence[int],
    *,
    laddered: bool = True,
) -> Placement:
    """Plan a prefill that computes from `resume` to `length`.

    `anchors` are positions worth more than their place on the ladder, the most valued first.
    Only those that are stored or still ahead can be had.
    """
    wished = {*anchors, *(ladder(final) if laddered else [final])}
    available = {*stored, *(position for position in wished if position >= resume)}
    required = [p for p in (final, *anchors) if p in available and 0 < p <= length]
    while True:
        keep = thin(available, length, required) if laddered else set(required)
        if len(keep) <= most_checkpoints(length) or len(required) <= 1:
            return Placement(keep, sorted(keep.difference(stored)))
        required.pop()
