"""What is remembered of a prefix between mounts, once for each model that has read it."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, Self

import msgpack

from kvfs.runner.checkpoints import MARGIN
from kvfs.runner.claim import Claim
from kvfs.runner.misses import QUOTED_TOKENS
from kvfs.store.keys import Key
from kvfs.store.store import Store


class Extent(NamedTuple):
    """Identifies some bytes, so that they can be recognised at the start of others."""

    size: int
    digest: bytes


class Thread(NamedTuple):
    """The transcript of an /auto conversation, without and with its last reply."""

    asked: Extent | None
    said: Extent


@dataclass(eq=False)
class Record:
    claim: Claim
    source: Extent | None = None  # the text that the rest was worked out from
    tokens: int = 0
    tokens_file_size: int = 0
    required: list[Key] = field(default_factory=list)  # the chunks, then any final checkpoint
    was_ready: bool = False
    error: str | None = None
    last: dict[str, Any] | None = None
    created: float = field(default_factory=time.time)
    clock: tuple[bytes, float] | None = None  # an opening, and the time its template sees
    ids: bytes | None = None  # the exact tokens, where a client sent tokens instead of text
    thread: Thread | None = None

    def drop_quoted_ask(self) -> bool:
        """A record of format 1 may quote its last ask, which must not outlast that ask's file."""
        miss = self.last and self.last["finish_reason"] and not self.thread and self.last["miss"]
        if not (miss and miss["text"] and miss["token"] + QUOTED_TOKENS + MARGIN > self.tokens):
            return False
        miss["text"] = ""
        return True

    def pack(self) -> dict[str, Any]:
        plain = {f.name: getattr(self, f.name) for f in fields(self) if f.name != "claim"}
        hold = self.claim.hold
        return plain | {
            "keys": list(hold.keys),
            "used": hold.used,
            "opening": self.claim.opening,
            "branches": self.claim.branches,
        }

    @classmethod
    def unpack(cls, packed: dict[str, Any], store: Store, owner: object) -> Self:
        hold = store.hold(packed.pop("keys"), used=packed.pop("used"), owner=owner)
        record = cls(Claim(hold, packed.pop("opening"), packed.pop("branches")), **packed)
        record.source = record.source and Extent(*record.source)
        if record.thread:
            asked, said = record.thread
            record.thread = Thread(asked and Extent(*asked), Extent(*said))
        return record


def pack_records(records: dict[str, Record]) -> bytes:
    packed = {view: record.pack() for view, record in records.items()}
    return bytes(msgpack.packb(packed)) if packed else b""


def unpack_records(note: bytes, store: Store, owner: object) -> dict[str, Record]:
    packed = msgpack.unpackb(note) if note else {}
    return {view: Record.unpack(record, store, owner) for view, record in packed.items()}


def held_keys(note: bytes) -> Iterator[Key]:
    for record in msgpack.unpackb(note).values():
        yield from record["keys"]
