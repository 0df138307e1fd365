"""What is remembered of a prefix between mounts, once for each model that has read it."""

import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgpack

from kvfs.runner.checkpoints import MARGIN
from kvfs.runner.claim import Stake
from kvfs.runner.misses import QUOTED_TOKENS
from kvfs.store.keys import Key


class Extent(NamedTuple):
    """Identifies some bytes, so that they can be recognised at the start of others."""

    size: int
    digest: bytes


class Thread(NamedTuple):
    """The transcript of an /auto conversation, without and with its last reply."""

    asked: Extent | None
    said: Extent


class Cues(NamedTuple):
    """What else a request may know an /auto conversation by."""

    opening: bytes  # digests
    tools: bytes | None
    # A reply's id stands for so many of the messages after the first `own`.
    replies: dict[str, int]
    own: int
    promised: bytes  # the digest of all the messages that they stand for


@dataclass(eq=False)
class Record:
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
    cues: Cues | None = None
    edition: int = 0  # of the way that a chat becomes tokens

    def drop_quoted_ask(self) -> bool:
        """A record of format 1 may quote its last ask, which must not outlast that ask's file."""
        miss = self.last and self.last["finish_reason"] and not self.thread and self.last["miss"]
        if not (miss and miss["text"] and miss["token"] + QUOTED_TOKENS + MARGIN > self.tokens):
            return False
        miss["text"] = ""
        return True


def pack_records(records: dict[str, tuple[Record, Stake]]) -> bytes:
    """By view. The keys here are format 1, whatever the fields are called."""
    packed = {
        view: {
            "source": record.source,
            "tokens": record.tokens,
            "tokens_file_size": record.tokens_file_size,
            "required": record.required,
            "was_ready": record.was_ready,
            "error": record.error,
            "last": record.last,
            "created": record.created,
            "clock": record.clock,
            "ids": record.ids,
            "thread": record.thread,
            "cues": record.cues,
            "edition": record.edition,
            "keys": stake.keys,
            "used": stake.used,
            "opening": stake.opening,
            "branches": stake.branches,
        }
        for view, (record, stake) in records.items()
    }
    return bytes(msgpack.packb(packed)) if packed else b""


def unpack_records(note: bytes) -> dict[str, tuple[Record, Stake]]:
    packed = msgpack.unpackb(note) if note else {}
    return {view: _unpacked(stored) for view, stored in packed.items()}


def _unpacked(stored: dict[str, Any]) -> tuple[Record, Stake]:
    source, thread = stored["source"], stored["thread"]
    record = Record(
        source=source and Extent(*source),
        tokens=stored["tokens"],
        tokens_file_size=stored["tokens_file_size"],
        required=stored["required"],
        was_ready=stored["was_ready"],
        error=stored["error"],
        last=stored["last"],
        created=stored["created"],
        clock=stored["clock"],
        ids=stored["ids"],
        thread=thread and Thread(thread[0] and Extent(*thread[0]), Extent(*thread[1])),
        cues=Cues(*stored["cues"]) if stored.get("cues") else None,
        edition=stored.get("edition", 0),
    )
    return record, Stake(stored["keys"], stored["used"], stored["opening"], stored["branches"])
