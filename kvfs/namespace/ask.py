"""An ask or a say, from the time that it is written until its answer is a file."""

import itertools
from dataclasses import dataclass, field

import trio

from kvfs.files.database import digest
from kvfs.files.node import Access, Node
from kvfs.names import is_say
from kvfs.namespace.evidence import seal
from kvfs.runner.answer import Answer


@dataclass(eq=False)
class Ask:
    file: Node
    name: str  # that the file had when it became one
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
    # What the source may be while it runs: as it was stored, as it was read, and after any say.
    sources: list[object] = field(default_factory=list)
    makes_way_for: int | None = None  # a process that is about to create a file as its answer

    answer: Answer = field(default_factory=Answer)
    text: bytearray = field(default_factory=bytearray)
    model: str | None = None
    streams: bool = True  # or else the answer is known only when it is whole
    parts_read: int = 0
    whole: bytes | None = None
    readers: int = 0
    serial: int = field(default_factory=itertools.count().__next__)

    @property
    def is_say(self) -> bool:
        return is_say(self.name)

    @property
    def seal(self) -> str:
        assert self.question is not None
        return seal(digest(self.question))
