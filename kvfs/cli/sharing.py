"""Arranges prefixes by the chunks that they share. Pure."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

Summary = dict[str, Any]


@dataclass
class Branch:
    """A stretch of state, and the prefixes that go on from it. A leaf is one prefix."""

    size: int = 0
    prefix: Summary | None = None
    children: list["Branch"] = field(default_factory=list)
    count: int = 1
    used: float = 0.0

    @property
    def total(self) -> int:
        return self.size + sum(child.total for child in self.children)


def sharing_tree(prefixes: list[Summary]) -> list[Branch]:
    """A leaf's size is what deleting that prefix would free."""
    holders = Counter(key for prefix in prefixes for key, _, _ in prefix["blobs"])
    chunks = {
        id(prefix): [(key, size) for key, kind, size in prefix["blobs"] if kind == "kv"]
        for prefix in prefixes
    }
    counted: set[str] = set()

    def leaf(prefix: Summary) -> Branch:
        own = sum(size for key, _, size in prefix["blobs"] if holders[key] == 1)
        return Branch(own, prefix, used=prefix["used"])

    def split(group: list[Summary], depth: int) -> list[list[Summary]]:
        by_chunk = defaultdict(list)
        for prefix in group:
            following = chunks[id(prefix)][depth : depth + 1]
            by_chunk[following[0][0] if following else id(prefix)].append(prefix)
        return list(by_chunk.values())

    def branch(group: list[Summary], depth: int) -> Branch:
        if len(group) == 1:
            return leaf(group[0])
        while len(parts := split(group, depth)) == 1:
            depth += 1
        in_group = Counter((key, size) for prefix in group for key, _, size in prefix["blobs"])
        children = ordered([branch(part, depth) for part in parts])
        # What only this group holds, and no smaller group has accounted for.
        shared = {key: size for (key, size), n in in_group.items() if 1 < n == holders[key]}
        size = sum(size for key, size in shared.items() if key not in counted)
        counted.update(shared)
        return Branch(size, None, children, len(group), children[0].used)

    def ordered(branches: list[Branch]) -> list[Branch]:
        return sorted(branches, key=lambda branch: -branch.used)

    return ordered([branch(group, 0) for group in split(prefixes, 0)])
