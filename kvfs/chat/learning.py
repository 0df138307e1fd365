"""Learning a reply's format from a template: render made-up turns, and keep the text between.

Calls count as learnt only if awkward ones, as the template writes them, are read back.
"""

import json
import re
from collections.abc import Collection
from dataclasses import replace
from itertools import product
from typing import Any

from kvfs.chat.format import Brackets, Calls, Format, Frame, Tags
from kvfs.chat.mending import Mender
from kvfs.chat.reply import Reply, Tools
from kvfs.chat.samples import (
    ASKED,
    ID_A,
    ID_B,
    KEY_A,
    KEY_B,
    NAME_A,
    NAME_B,
    SAID,
    SCHEMA,
    THOUGHT,
    TOOLS,
    VALUE_A,
    VALUE_B,
    Fields,
    call,
    called,
    turn,
)  # fmt: skip
from kvfs.chat.spelling import ID, INDEX, NAME, beginnings, markers, shared_end, shared_start
from kvfs.chat.unwritten import with_unwritten

_REASONING_KEYS = "reasoning_content", "thinking", "reasoning", "tool_plan"
_SWITCHES: tuple[Fields, ...] = {}, {"enable_thinking": True, "thinking": True}
_THINKING_PAIR = re.compile(r"([<\[])([\w:]*think\w*[>\]])", re.IGNORECASE)
_BRACKETS = re.compile(
    rf"""([{{(])\s*("?){KEY_A}\2\s*([:=])\s*(\S+?){VALUE_A}\4\s*[}})]""",
)
_TYPES = {
    "string": VALUE_A,
    "number": 7350,
    "boolean": True,
    "object": {},
    "array": [],
    "null": None,
}
_AWKWARD = {
    KEY_A: ' It\'s "odd",\n\tna\u00efve \u4e16\u754c \\n <b> & {[( ',
    KEY_B: "1.10",
    "zqkeyc": {"list": [1, -2.5, True, "a, b"], "more": {"quoted": 'a "b"\n'}},
    "zqkeyd": False,
}


class _Unlearnable(Exception):
    pass


def learn_format(mender: Mender, source: str, turn_ends: Collection[str]) -> Format:
    """`turn_ends` are the spellings of the tokens that end a generation."""
    learner = _Learner(mender, source, turn_ends)
    try:
        learner.learn_frame()
        if mender.has_calls:
            learner.learn_calls()
    except _Unlearnable:
        return with_unwritten(Format(learner.frame), source)
    return with_unwritten(Format(learner.frame, learner.calls), source)


class _Learner:
    def __init__(self, mender: Mender, source: str, turn_ends: Collection[str]) -> None:
        self._mender, self._source, self._turn_ends = mender, source, [*filter(None, turn_ends)]
        self.frame = self._mentioned_frame()
        self.calls: Calls | None = None

    # Renderings

    def _text(self, reply: Fields | None, tools: bool, **variables: Any) -> str:
        """What follows the user's words: a reply as history, or else the prompt for one."""
        messages = [turn("user", ASKED), *filter(None, [reply])]
        variables["add_generation_prompt"] = reply is None
        text = self._mender.render(messages, TOOLS if tools else None, **variables)
        if text is None or ASKED not in text:
            raise _Unlearnable
        return text.rpartition(ASKED)[2]

    def _spoken(self, reply: Fields) -> str:
        """A reply as a model would generate it, after any reasoning."""
        tools = "tool_calls" in reply
        prompt, text = self._text(None, tools), self._text(reply, tools)
        header = shared_start(prompt, text)
        if self._bare(prompt.removeprefix(header)):
            raise _Unlearnable  # history says nothing of what follows such a prompt
        return self._bare(text.removeprefix(header))

    def _bare(self, text: str) -> str:
        """Without the empty blocks that it starts with."""
        frame = self.frame
        empty = [frame.thinks, frame.thought, *(says + frame.thought for says in frame.says)]
        while first := next(filter(text.lstrip().startswith, empty), None):
            text = text.lstrip().removeprefix(first)
        return text.lstrip()

    def _to_turn_end(self, text: str) -> str:
        return text[: min((text.index(e) for e in self._turn_ends if e in text), default=len(text))]

    # The frame

    def _mentioned_frame(self) -> Frame:
        for bracket, rest in [("<", "think>"), *_THINKING_PAIR.findall(self._source)]:
            if f"{bracket}/{rest}" in self._source:
                return Frame(bracket + rest, f"{bracket}/{rest}", reasons=True)
        return Frame()

    def learn_frame(self) -> None:
        self._learn_reasoning()
        self._learn_skipping()
        says, found, ending = self._spoken(turn("assistant", SAID)).partition(SAID)
        if not found or (says and not markers(says)):
            raise _Unlearnable
        # Some templates add the prompt for a reply even when they are not asked to.
        prompt = self._text(None, False)
        if len(markers(prompt)) > 1:
            ending = ending.removesuffix(prompt.removeprefix(beginnings(prompt)[0]))
        self._turn_ends += markers(ending)[-1:] or filter(None, [ending.strip()])
        said = self._to_turn_end(ending).strip()
        self.frame = replace(self.frame, says=(says.strip(),) * bool(says), said=said)

    def _learn_skipping(self) -> None:
        frame = self.frame
        on, off = (self._text(None, False, enable_thinking=switch) for switch in (True, False))
        header = on.rpartition(frame.thinks)[0]
        if frame.is_open(on) and not frame.is_open(off) and off.startswith(header):
            self.frame = replace(frame, skipped=off.removeprefix(header))

    def _learn_reasoning(self) -> None:
        for key, switches in product(_REASONING_KEYS, _SWITCHES):
            replies = turn("assistant", SAID), called([call(NAME_A, ID_A)])
            texts = []
            for reply in replies[: 1 + self._mender.has_calls]:
                try:
                    texts.append(
                        self._text(reply | {key: THOUGHT}, "tool_calls" in reply, **switches)
                    )
                except _Unlearnable:
                    texts.append("")
            if any(THOUGHT in text for text in texts):
                self._take_reasoning(texts, self._text(None, False, **switches), switches)
                if key != _REASONING_KEYS[0]:
                    self._mender.name_reasoning(key)
                return

    def _take_reasoning(self, texts: list[str], prompt: str, switches: Fields) -> None:
        """`texts` have reasoning before an answer and before a call, where that is shown."""
        shown = [text.partition(THOUGHT) for text in texts if THOUGHT in text]
        before, _, after = shown[0]
        between = after.partition(SAID)[0] if SAID in after else beginnings(after)[0]
        if not markers(between):
            return
        plain = self._text(turn("assistant", SAID), False, **switches).partition(SAID)[0]
        header = plain.removeprefix(shared_start(plain, prompt)).strip()
        closers = between.strip().removesuffix(header), shared_start(between, shown[-1][2])
        thought = min((one.strip() for one in (between, *closers) if markers(one)), key=len)
        shared = shared_start(before, prompt)
        thinks = before.removeprefix(shared).strip() or prompt.removeprefix(shared).strip()
        if not thinks or thought in thinks:  # both have it, so it is their last markers
            ends = (
                before.rstrip()[found:] for found in map(before.rindex, reversed(markers(before)))
            )
            thinks = next((end for end in ends if not thought.endswith(end)), "")
        if thinks:
            pause = between.partition(thought)[2]
            self.frame = Frame(thinks, thought, pause if pause.isspace() else "", reasons=True)

    # Calls

    def _calls_text(self, *calls: Fields) -> str:
        """With slots in place of what is each call's own."""
        text = self._to_turn_end(self._spoken(called([*calls])))
        text = re.sub(f"{ID_A}|{ID_B}", ID, re.sub(f"{NAME_A}|{NAME_B}", NAME, text))
        return re.sub(r'(?<=[":])[012](?=["<\s])', INDEX, text)

    def learn_calls(self) -> None:
        one = self._calls_text(call(NAME_A, ID_A))
        opens, named, rest = one.partition(NAME)
        if not named:
            raise _Unlearnable
        head, arguments, closes = self._arguments(rest)
        joins = None
        with_second = self._calls_text(call(NAME_A, ID_A), call(NAME_B, ID_B))
        if (
            len(self._mender([called([call(NAME_A, ID_A)] * 2)])) == 1
            and with_second.count(VALUE_A) == 2
        ):
            shared = one.removesuffix(closes)
            joins = with_second.removeprefix(shared).partition(NAME)[0]
        self.calls = Calls(_openers(opens, joins, closes), head, arguments, joins, closes.rstrip())
        if isinstance(arguments, Brackets) and arguments.escapes and not self._reads_back():
            self._mender.escape_strings(arguments.quote)
        if not self._reads_back():
            raise _Unlearnable

    def _arguments(self, rest: str) -> tuple[str, Brackets | Tags, str]:
        """What lies between the name and the arguments, their notation, and what follows them."""
        if found := _BRACKETS.search(rest):
            return rest[: found.start()], Brackets(*found.groups()), rest[found.end() :]
        pair = self._calls_text(call(NAME_A, ID_A, **{KEY_A: VALUE_A, KEY_B: VALUE_B}))
        first, between = _between(rest, "", KEY_A), _between(pair, VALUE_A, KEY_B)
        key_opens = shared_end(first, between)
        value_closes = between.removesuffix(key_opens)
        after = rest.partition(VALUE_A)[2]
        if not (key_opens.strip() and value_closes.strip() and after.startswith(value_closes)):
            raise _Unlearnable
        key_closes = _between(rest, KEY_A, VALUE_A)
        awkward = self._calls_text(call(NAME_A, ID_A, **{KEY_A: f"{VALUE_A}<&\n{VALUE_B}"}))
        wraps = (
            _between(awkward, KEY_A + key_closes, VALUE_A),
            _between(awkward, VALUE_B, value_closes),
        )
        typed = tuple((kind, self._key_closes(kind, key_closes, value_closes)) for kind in _TYPES)
        tags = Tags(key_opens, typed, value_closes, wraps if all(wraps) else None)
        return first.removesuffix(key_opens), tags, after.removeprefix(value_closes)

    def _key_closes(self, kind: str, of_string: str, value_closes: str) -> str:
        """It ends as a string's does, but may name the type before that."""
        text = self._calls_text(call(NAME_A, ID_A, **{KEY_A: _TYPES[kind]}))
        inside = text.partition(KEY_A)[2].partition(value_closes)[0]
        last = of_string[len(of_string.rstrip()) - 1 :]
        before, found, _ = inside.rpartition(last)
        return before + last if found else of_string

    def _reads_back(self) -> bool:
        assert self.calls is not None
        written = [call(NAME_A, ID_A, **_AWKWARD), call(NAME_B, ID_B)]
        written = written[: 1 if self.calls.joins is None else 2]
        reply = Reply(
            Format(self.frame, self.calls), Tools(dict.fromkeys((NAME_A, NAME_B), SCHEMA), str)
        )
        reply.feed(self._to_turn_end(self._spoken(called(written))), last=True)
        read = [
            {"name": one.function.name, "arguments": json.loads(str(one.function.arguments))}
            for one in reply.calls
        ]
        return read == [one["function"] for one in written] and not reply.message().content


def _between(text: str, start: str, end: str) -> str:
    inside, found, _ = (text.partition(start)[2] if start else text).partition(end)
    if not found:
        raise _Unlearnable
    return inside


def _openers(opens: str, joins: str | None, closes: str) -> tuple[str, ...]:
    """Models leave out what opens a row of calls, or the first marker of a call."""
    own = shared_end(opens, joins or opens).strip()
    if own != opens.strip():
        later = own if markers(own) and own.startswith(markers(own)[0]) else ""
    else:
        inner = own.removeprefix(beginnings(own)[0]).strip()
        later = inner if inner.startswith("<") else ""
    return (opens.strip(), later) if later else (opens.strip(),)
