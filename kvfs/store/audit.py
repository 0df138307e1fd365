"""The store's invariants, checked against its files."""

from collections.abc import Set
from dataclasses import dataclass, field

from kvfs.errors import BadBlob
from kvfs.store.disk import Disk
from kvfs.store.keys import Key


@dataclass
class Audit:
    blobs: int = 0
    size: int = 0
    damage: list[str] = field(default_factory=list)
    leftovers: list[str] = field(default_factory=list)

    @property
    def problems(self) -> list[str]:
        return self.damage + self.leftovers


def audit(disk: Disk, held: Set[Key]) -> Audit:
    """Every blob is whole, correctly named and held, and no temporary file remains."""
    found = Audit()
    for name in sorted(disk.names()):
        try:
            head, _ = disk.read_head(name)
            disk.read(head.label.key)
        except BadBlob as error:
            found.damage.append(f"blobs/{name}: {error}")
            continue
        found.blobs += 1
        found.size += head.size
        if head.label.key not in held:
            found.leftovers.append(f"blobs/{name}: no prefix holds it")
    found.leftovers += [f"tmp/{path.name}: half written" for path in disk.temporaries.glob("*")]
    return found
