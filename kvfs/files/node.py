"""A file, symbolic link or directory of a user's."""

import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from kvfs.files.database import Content, digest

ROOT_ID = 1


class Access(NamedTuple):
    """`mode` includes the file type."""

    mode: int
    uid: int
    gid: int

    @classmethod
    def own(cls, mode: int) -> Self:
        """For what the daemon makes itself."""
        return cls(mode, os.getuid(), os.getgid())


@dataclass(eq=False, slots=True)
class Node:
    id: int
    name: str
    access: Access
    mtime_ns: int
    ctime_ns: int
    size: int = 0
    digest: bytes = digest(b"")
    # What the daemon has attached to a file. Writing to the file voids its receipt.
    receipt: bytes = b""
    remark: str = ""
    parent: "Node | None" = field(default=None, repr=False)
    children: dict[str, "Node"] = field(default_factory=dict, repr=False)
    # The content, while the database does not have it: not yet committed, or removed.
    unsaved: Content | None = field(default=None, repr=False)

    @property
    def is_directory(self) -> bool:
        return stat.S_ISDIR(self.access.mode)

    @property
    def exists(self) -> bool:
        return self.parent is not None or self.id == ROOT_ID

    @property
    def path(self) -> str:
        names, node = [], self
        while node.parent is not None:
            names.append(node.name)
            node = node.parent
        return "/".join(reversed(names))

    @property
    def readers(self) -> int:
        """Its group's and others' read bits, less those that a directory above it shuts out."""
        bits, node = self.access.mode & 0o044, self.parent
        while node is not None:
            bits, node = bits & node.access.mode << 2, node.parent
        return bits

    def walk(self) -> Iterator["Node"]:
        pending = [self]
        while pending:
            yield (node := pending.pop())
            pending.extend(node.children.values())
