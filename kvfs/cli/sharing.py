"""Arranges prefixes by the chunks that they share. Pure."""

import heapq
from dataclasses import dataclass, field
from itertools import pairwise, takewhile
from operator import eq
from typing import Any, NamedTuple

Summary = dict[str, Any]


@dataclass
class Branch:
    """A stretch of state, and the prefixes that go on from it. A leaf is one prefix."""

    size: int
    total: int  # with all that is below it
    used: float
    count: int = 1
    prefix: Summary | None = None
    children: list["Branch"] = field(default_factory=list)


class _Group(NamedTuple):
    """Neighbours that share `depth` chunks, from the prefix numbered `first` on."""

    depth: int
    first: int
    members: list[Branch]


class _Blobs:
    """Gives each blob to the first range of prefixes that asks and includes all its holders."""

    def __init__(self, prefixes: list[Summary]) -> None:
        spans: dict[str, tuple[int, int, int]] = {}
        for number, prefix in enumerate(prefixes):
            for key, _, size in prefix["blobs"]:
                spans[key] = number, spans[key][1] if key in spans else number, size
        self._ahead = sorted(spans.values(), reverse=True)  # by last holder
        self._passed: list[tuple[int, int]] = []  # a heap, by first holder

    def take(self, first: int, last: int) -> int:
        """Returns their size. `last` may not go down from call to call."""
        while self._ahead and self._ahead[-1][0] <= last:
            _, holder, size = self._ahead.pop()
            heapq.heappush(self._passed, (-holder, size))
        taken = 0
        while self._passed and -self._passed[0][0] >= first:
            taken += heapq.heappop(self._passed)[1]
        return taken


def sharing_tree(prefixes: list[Summary]) -> list[Branch]:
    """A leaf's size is what deleting that prefix would free.

    Sorted by their chunks, the prefixes of any branch are neighbours, so one pass builds it all.
    """
    prefixes = sorted(prefixes, key=_chunks)
    depths = [sum(takewhile(bool, map(eq, a, b))) for a, b in pairwise(map(_chunks, prefixes))]
    groups, blobs = [_Group(0, 0, [])], _Blobs(prefixes)
    for number, (prefix, depth) in enumerate(zip(prefixes, [*depths, 0], strict=False)):
        first, own = number, blobs.take(number, number)
        branch = Branch(own, own, prefix["used"], prefix=prefix)
        while groups[-1].depth > depth:
            _, first, members = groups.pop()
            branch = _joined([*members, branch], blobs.take(first, number))
        if groups[-1].depth < depth:
            groups.append(_Group(depth, first, []))
        groups[-1].members.append(branch)
    return _newest_first(groups[0].members)


def _chunks(prefix: Summary) -> list[str]:
    return [key for key, kind, _ in prefix["blobs"] if kind == "kv"]


def _joined(members: list[Branch], size: int) -> Branch:
    children = _newest_first(members)
    total, count = sum(c.total for c in children), sum(c.count for c in children)
    return Branch(size, size + total, children[0].used, count, None, children)


def _newest_first(branches: list[Branch]) -> list[Branch]:
    return sorted(branches, key=lambda branch: -branch.used)
