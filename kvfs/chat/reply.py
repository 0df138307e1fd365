"""Splits generated text, as it arrives, into reasoning, content and tool calls."""

import json
import secrets
from collections.abc import Callable
from typing import Literal, NamedTuple

from kvfs.chat.families import Family, Schemas
from kvfs.chat.messages import Function, Message, ToolCall
from kvfs.chat.reasoning import Style
from kvfs.chat.scanner import Scanner


class Text(NamedTuple):
    kind: Literal["content", "reasoning_content"]
    text: str


Part = Text | ToolCall


class Tools(NamedTuple):
    family: Family
    schemas: Schemas
    most_calls: int | None = None


class Reply:
    """However the text is cut into pieces, the parts add up to the same message.

    Whitespace next to reasoning or a call is the format's, and is dropped. What looks like a
    call but is not one stays content. Without a style, all text is content.
    """

    def __init__(self, style: Style | None = None, tools: Tools | None = None) -> None:
        self.parts: list[Part] = []
        self._style = style
        self._tools = tools
        self._scanner = Scanner()
        self._state: Callable[[bool], bool] = self._opening if style else self._content
        self._space = ""  # held back until it is known what follows
        self._trimming = False
        self._body = ""

    @property
    def markers(self) -> str:
        """The control tokens that occur in this must reach `feed` as text."""
        family = [self._tools.family.opens, self._tools.family.closes] if self._tools else []
        return " ".join([*(self._style or ()), *family])

    def feed(self, text: str, *, last: bool = False) -> None:
        self._scanner.pending += text
        while self._state(last):
            pass

    def message(self) -> Message:
        def joined(kind: str) -> str:
            return "".join(p.text for p in self.parts if isinstance(p, Text) and p.kind == kind)

        return Message(
            role="assistant",
            content=joined("content"),
            reasoning_content=joined("reasoning_content") or None,
            tool_calls=self.calls or None,
        )

    @property
    def is_reasoning(self) -> bool:
        return self._state == self._reasoning

    @property
    def calls(self) -> list[ToolCall]:
        return [part for part in self.parts if isinstance(part, ToolCall)]

    # Each state consumes what it can, and returns whether another state should go on.

    def _opening(self, last: bool) -> bool:
        assert self._style is not None
        start = self._scanner.pending.lstrip()
        for marker, state in (
            (self._style.opens, self._reasoning),
            (self._style.skipped, self._content),
        ):
            if marker and start.startswith(marker):
                self._scanner.pending = start.removeprefix(marker)
                return self._enter(state)
            if marker.startswith(start) and not last:
                return False
        self._state = self._content
        return True

    def _reasoning(self, last: bool) -> bool:
        assert self._style is not None
        text, marker = self._scanner.take([self._style.closes], last=last)
        self._say("reasoning_content", text)
        return marker is not None and self._enter(self._content)

    def _content(self, last: bool) -> bool:
        markers = [self._tools.family.opens] if self._tools else []
        text, marker = self._scanner.take(markers, last=last)
        self._say("content", text)
        if marker:
            self._state = self._call
        elif self._space and (last or not markers):
            self.parts.append(Text("content", self._space))
            self._space = ""
        return marker is not None

    def _call(self, last: bool) -> bool:
        assert self._tools is not None
        family, schemas, most_calls = self._tools
        text, marker = self._scanner.take([family.closes], last=last)
        self._body += text
        if marker is None and not last:
            return False
        if function := family.parse(self._body, schemas):
            if len(self.calls) != most_calls:
                self.parts.append(_tool_call(function))
            self._body = ""
            return self._enter(self._content)
        if marker:  # an argument may quote the marker, so the call may yet go on
            self._body += marker
            return True
        self._say("content", family.opens + self._body)
        self._state, self._body = self._content, ""
        return True

    def _enter(self, state: Callable[[bool], bool]) -> bool:
        self._state, self._space, self._trimming = state, "", True
        return True

    def _say(self, kind: Literal["content", "reasoning_content"], text: str) -> None:
        text = self._space + (text.lstrip() if self._trimming else text)
        solid = text.rstrip()
        self._space = text[len(solid) :]
        if solid:
            self._trimming = False
            self.parts.append(Text(kind, solid))


def _tool_call(function: Function) -> ToolCall:
    if not isinstance(function.arguments, str):
        function.arguments = json.dumps(function.arguments, ensure_ascii=False)
    return ToolCall(id=f"call_{secrets.token_hex(12)}", function=function)
