"""A directory's source: one file, or a system text and the messages that go on after it."""

import stat
from collections.abc import Iterable, Sequence

from kvfs.files.database import digest
from kvfs.files.node import Node
from kvfs.names import MESSAGES, SOURCES, SYSTEM
from kvfs.prefixes.record import Extent


def parts_in(directory: Node) -> list[Node]:
    """In the order in which they are read. The last names the kind of source."""
    files = filter(None, map(directory.children.get, SOURCES))
    return [file for file in files if stat.S_ISREG(file.access.mode)]


def go_together(names: Iterable[str]) -> bool:
    return len(given := set(names)) == 1 or given == {SYSTEM, MESSAGES}


def extent_of(parts: Sequence[Node]) -> Extent:
    if len(parts) == 1:
        return Extent(parts[0].size, parts[0].digest)
    return Extent(sum(part.size for part in parts), digest(b"".join(p.digest for p in parts)))


def text_of(parts: Sequence[Node]) -> tuple[tuple[str, bytes], ...]:
    """Tells one stored text from another. It is empty if there is no source."""
    return tuple((part.name, part.digest) for part in parts)
