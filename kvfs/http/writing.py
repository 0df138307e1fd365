"""What a protocol must say of an answer: the whole of it, or the events of a stream."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from kvfs.chat.reply import Arguments, Part, Text
from kvfs.http.failures import Failure
from kvfs.runner.answer import Answer

Json = dict[str, Any]
Events = Iterator[Json]
CALL = "call"


class Writer(ABC):
    farewell = b""  # what ends a stream, after its events

    def __init__(self, answer: Answer, model: str) -> None:
        self.answer, self.model = answer, model
        self._odds_sent = 0

    def new_odds(self) -> list[Json] | None:
        """The logprobs that have not been sent yet, if any are wanted."""
        if (odds := self.answer.generation.odds) is None:
            return None
        new = odds[self._odds_sent :]
        self._odds_sent += len(new)
        return new

    @abstractmethod
    def whole(self) -> Json: ...

    def begin(self) -> Events:
        yield from ()

    @abstractmethod
    def wait(self) -> Events:
        """Clients that time out for silence do not count a comment as a sign of life."""

    @abstractmethod
    def write(self, part: Part) -> Events: ...

    @abstractmethod
    def end(self) -> Events: ...

    @abstractmethod
    def fail(self, failure: Failure) -> Events: ...


@dataclass
class Block:
    """A stretch of text, of reasoning, or one call's arguments."""

    number: int
    kind: str  # that of a text, or CALL
    id: str
    name: str
    text: str = ""
    odds: list[Json] = field(default_factory=list)


class BlockWriter(Writer):
    """For the protocols in which a reply is a row of blocks, each opened and closed in turn."""

    def __init__(self, answer: Answer, model: str) -> None:
        super().__init__(answer, model)
        self.blocks: list[Block] = []

    def write(self, part: Part) -> Events:
        kind, *head = (part.kind, "", "") if isinstance(part, Text) else (CALL, part.id, part.name)
        if not self.blocks or self.blocks[-1].kind != kind or head[1]:
            yield from self.close_last()
            self.blocks.append(Block(len(self.blocks), kind, head[0] or "", head[1] or ""))
            yield from self.open(self.blocks[-1])
        self.blocks[-1].text += part.text
        yield from self.add(self.blocks[-1], part.text)

    def close_last(self) -> Events:
        if self.blocks:
            yield from self.close(self.blocks[-1])

    def is_whole(self, block: Block) -> bool:
        return block.kind != CALL or any(call.id == block.id for call in self.answer.reply.calls)

    def whole_blocks(self) -> list[Block]:
        """Of an answer that is not streamed."""
        for part in merged(self.answer.reply.parts):
            list(self.write(part))
        return [*filter(self.is_whole, self.blocks)]

    @abstractmethod
    def open(self, block: Block) -> Events: ...

    @abstractmethod
    def add(self, block: Block, text: str) -> Events: ...

    @abstractmethod
    def close(self, block: Block) -> Events: ...


def merged(parts: list[Part]) -> list[Part]:
    joined: list[Part] = []
    for part in parts:
        last = joined[-1] if joined else None
        if isinstance(part, Text) and isinstance(last, Text) and part.kind == last.kind:
            joined[-1] = Text(part.kind, last.text + part.text)
        elif isinstance(part, Arguments) and isinstance(last, Arguments) and part.name is None:
            joined[-1] = last._replace(text=last.text + part.text)
        else:
            joined.append(part)
    return joined
