"""Splits generated text, as it arrives, into reasoning, content and tool calls."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Literal, NamedTuple

from kvfs.chat.cursor import Cursor, Found, Malformed, Reading, Sink
from kvfs.chat.format import Brackets, Format
from kvfs.chat.messages import Function, Message, ToolCall
from kvfs.chat.scanner import Scanner
from kvfs.chat.schemas import Schema
from kvfs.chat.signs import CALL, OBJECT, SAYS, THINKS, THOUGHT, signs
from kvfs.chat.spelling import markers
from kvfs.chat.tagged import read_tagged
from kvfs.chat.values import JSON, Values, parsed

Kind = Literal["content", "reasoning_content"]

_NAME_KEYS, _ARGUMENTS_KEYS = ("name", "tool_name"), ("arguments", "parameters", "args")


class Text(NamedTuple):
    kind: Kind
    text: str


class Arguments(NamedTuple):
    """More of a call's arguments. The first piece of each call has its id and name."""

    number: int
    text: str
    id: str | None = None
    name: str | None = None


Part = Text | Arguments


class Tools(NamedTuple):
    schemas: Mapping[str, Schema]  # of each tool's parameters, by name
    new_id: Callable[[], str]
    most_calls: int | None = None


class Reply:
    """However the text is cut into pieces, the message is the same.

    Whitespace next to reasoning or a call is the format's, and is dropped. What looks like a call
    but is not one stays content, unless a limit cut it off. Without a format, all text is content.
    """

    def __init__(
        self,
        form: Format | None = None,
        tools: Tools | None = None,
        stops: Sequence[str] = (),
        *,
        is_reasoning: bool = False,
    ) -> None:
        self.parts: list[Part] = []
        self.calls: list[ToolCall] = []  # those that are whole
        self.is_reasoning = is_reasoning
        self.stopped_at: str | None = None
        # The control tokens that occur in this must reach `feed` as text.
        self.markers = " ".join([form.markers if form else "", *stops])
        self._form, self._tools, self._stops = form or Format(), tools, stops
        odd = tools and "".join(sorted({*re.sub(r"[\w.-]", "", "".join(tools.schemas))}))
        self._signs = signs(self._form, odd)
        self._cursor, self._before_stop = Cursor(), Scanner()
        self._space = ""  # held back until it is known what follows
        self._trimming = is_reasoning
        self._calls_begun = 0
        self._holds_space = bool(form and self._signs.in_answer)
        self._reading = self._read() if form else self._cursor.find([], self._answer)

    @property
    def has_broken_call(self) -> bool:
        return self._cursor.cut and self._calls_begun > len(self.calls)

    def feed(self, text: str, *, last: bool = False, cut: bool = False) -> None:
        """`cut` says that a limit ended the text, and not the model."""
        self._cursor.text += text
        self._cursor.ended, self._cursor.cut = last, cut
        next(self._reading, None)
        if last:
            self._answer("", last=True)
            self._release_space()

    def message(self) -> Message:
        def joined(kind: str) -> str:
            return "".join(p.text for p in self.parts if isinstance(p, Text) and p.kind == kind)

        return Message(
            role="assistant",
            content=joined("content"),
            reasoning_content=joined("reasoning_content") or None,
            tool_calls=self.calls or None,
        )

    # Blocks

    def _read(self) -> Reading[None]:
        cursor = self._cursor
        if self.is_reasoning:
            yield from self._reasoning()
        while True:
            found = yield from cursor.match(self._signs.at_start)
            while not (found and (yield from self._follow(found))):
                if (found := (yield from cursor.find(self._signs.in_answer, self._answer))) is None:
                    return

    def _follow(self, found: Found) -> Reading[bool]:
        """Returns whether a new block may begin after what was found."""
        if found.kind in (CALL, OBJECT):
            return (yield from self._calls(found))
        self._turn()
        if found.kind == THINKS:
            yield from self._reasoning()
        return found.kind != SAYS

    def _reasoning(self) -> Reading[None]:
        """A call in it may be a draft, and counts only if the model ends without closing it."""
        cursor, thought, held = self._cursor, self._signs.thought, list[str]()
        self.is_reasoning = True
        found = yield from cursor.find(thought + self._signs.calls, self._think)
        if found and found.kind != THOUGHT:
            cursor.at = start = found.match.start()
            closed = yield from cursor.find(thought, held.append)
            if closed or cursor.cut:
                self._think("".join(held))
                found = closed
            else:
                cursor.at = start
        self.is_reasoning = found is None
        self._turn()

    # Calls

    def _calls(self, found: Found) -> Reading[bool]:
        """Returns False if there was no call after all, which leaves the cursor just inside it."""
        cursor, signs = self._cursor, self._signs
        announced = bool(markers(found.match[0]))  # or else it may as well be an answer
        while True:
            try:
                if found.kind == OBJECT:
                    yield from self._object(announced)
                elif not found.match.partial:
                    yield from self._call(found, announced)
            except Malformed:
                if not (cursor.cut and cursor.ran_out):
                    start = found.match.start()
                    cursor.at = start + len(found.match[0]) - len(found.match[0].lstrip()) + 1
                    self._answer(cursor.text[start : cursor.at])
                    return False
                cursor.at = len(cursor.text)
            self._turn()
            if (following := (yield from cursor.match(signs.joins[found.kind]))) is None:
                yield from cursor.match(signs.closes[found.kind])
                return True
            found = following

    def _call(self, found: Found, announced: bool) -> Reading[None]:
        calls, name = self._form.calls, found.match["name"]
        assert calls is not None
        with self._calling(name, announced) as (schema, take):
            if isinstance(calls.arguments, Brackets):
                yield from Values(self._cursor, calls.arguments, take).arguments()
            else:
                yield from read_tagged(self._cursor, calls, schema, take)

    def _object(self, announced: bool) -> Reading[None]:
        """Its keys may come in any order, and its arguments may be a string or absent."""
        pieces: list[str] = []
        yield from Values(self._cursor, JSON, pieces.append).value()
        fields = json.loads("".join(pieces))
        name = next((fields[key] for key in _NAME_KEYS if key in fields), None)
        given: object = next((fields[key] for key in _ARGUMENTS_KEYS if key in fields), None)
        given = {} if given is None and announced else given
        arguments = parsed(given if isinstance(given, str) else json.dumps(given))
        if not (isinstance(name, str) and arguments and isinstance(arguments[1], dict)):
            raise Malformed
        with self._calling(name, announced) as (_, take):
            take(arguments[0])

    @contextmanager
    def _calling(self, name: str, announced: bool) -> Iterator[tuple[Schema, Sink]]:
        """Sends the arguments on as they come. The call counts once they are whole."""
        tools, pieces, number = self._tools, list[str](), self._calls_begun
        assert tools is not None
        if name not in tools.schemas and not announced:
            raise Malformed
        self._answer("", last=True)
        call = ToolCall(id=tools.new_id(), function=Function(name=name))
        wanted = len(self.calls) != tools.most_calls and not self.stopped_at

        def take(text: str) -> None:
            pieces.extend(filter(None, [text]))
            if not (wanted and text) or pieces == ["{"]:  # so far it may be no call at all
                return
            if self._calls_begun > number:
                self.parts.append(Arguments(number, text))
            else:
                self._calls_begun += 1
                self.parts.append(Arguments(number, "".join(pieces), call.id, name))

        yield tools.schemas.get(name, {}), take
        if wanted:
            call.function.arguments = "".join(pieces)
            self.calls.append(call)

    # Text

    def _turn(self) -> None:
        """Something of another kind begins."""
        self._answer("", last=True)
        self._space, self._trimming = "", True

    def _think(self, text: str) -> None:
        self._say("reasoning_content", self._trimmed(text))

    def _answer(self, text: str, *, last: bool = False) -> None:
        if self.stopped_at:
            return
        self._before_stop.pending += self._trimmed(text)
        text, stop = self._before_stop.take(self._stops, last=last)
        self._say("content", text)
        if stop or (text and not self._holds_space):
            self._release_space()
        self.stopped_at = stop

    def _trimmed(self, text: str) -> str:
        text = text.lstrip() if self._trimming else text
        self._trimming &= not text
        return text

    def _say(self, kind: Kind, text: str) -> None:
        if text and not self.stopped_at:
            solid = (text := self._space + text).rstrip()
            self._space = text[len(solid) :]
            self.parts += [Text(kind, solid)] if solid else []

    def _release_space(self) -> None:
        self.parts += [Text("content", self._space)] if self._space else []
        self._space = ""
