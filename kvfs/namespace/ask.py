"""An ask, from the time that it is written until its answer is a file."""

import itertools
from dataclasses import dataclass, field

import trio

from kvfs.files.database import digest
from kvfs.files.node import Access, Node
from kvfs.namespace.evidence import seal
from kvfs.prefixes.record import Extent
from kvfs.runner.answer import Answer


@dataclass(eq=False)
class Ask:
    file: Node
    answer_name: str
    access: Access  # of the answer
    put: bool  # whether the file was put in place whole, so that it may be an old one
    copied: bool
    question: bytes | None = None  # once its writers have closed it
    written: float = 0.0
    alarm: float = 0.0  # when it is next looked at, while a writer holds it up
    waiting_for: str | None = None
    # Set when it has started or ended. Until then an earlier answer may still be in place.
    judged: trio.Event = field(default_factory=trio.Event)
    # The source as it was stored and as it was read, which differ during an append.
    sources: tuple[tuple[str, Extent] | None, ...] = ()
    makes_way_for: int | None = None  # a process that is about to create a file as its answer

    answer: Answer = field(default_factory=Answer)
    text: bytearray = field(default_factory=bytearray)
    parts_read: int = 0
    whole: bytes | None = None
    readers: int = 0
    serial: int = field(default_factory=itertools.count().__next__)

    @property
    def seal(self) -> str:
        assert self.question is not None
        return seal(digest(self.question))
