"""Putting messages in a form that a template takes whole.

Templates refuse, or leave out in silence, much that clients send. Each such habit has samples, and
ways to mend it from the mildest on. The first way by which all of the samples' text comes through
is used. If there is none, such messages are refused.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from kvfs.chat import mends
from kvfs.chat.mends import Mend
from kvfs.chat.samples import (
    ASKED,
    ID_A,
    NAME_A,
    NAME_B,
    SAID,
    TOOLS,
    VALUE_A,
    Fields,
    Messages,
    Render,
    call,
    called,
    result,
    turn,
)  # fmt: skip
from kvfs.errors import BadInput

_WORD = re.compile(r"zq[a-z]+")


class Mender:
    def __init__(self, render: Render) -> None:
        self._render = render
        self._mends: list[Mend] = []  # the last is applied first
        self.fills_tools = False
        self.has_calls = False
        self._takes_tool = lru_cache(1024)(lambda tool: bool(render([_USER], [json.loads(tool)])))

    @property
    def wants_short_ids(self) -> bool:
        return mends.short_ids in self._mends

    def __call__(self, messages: Messages) -> Messages:
        for mend in reversed(self._mends):
            messages = mend(messages)
        return messages

    def tools(self, tools: list[Fields]) -> list[Fields]:
        return [*map(mends.described, tools)] if self.fills_tools else tools

    def plainer_tools(self, tools: list[Fields]) -> list[Fields]:
        """For a template that spells schemas in its own way, and fails on some."""
        return [t if self._takes_tool(json.dumps(t)) else mends.schemas_as_text(t) for t in tools]

    def render(
        self, messages: Messages, tools: list[Fields] | None, **variables: Any
    ) -> str | None:
        with suppress(BadInput):
            return self._render(self(messages), tools and self.tools(tools), **variables)
        return None

    def learn(self) -> None:
        if (text := self.render([_USER], None)) is None:
            return  # it needs more than plain messages, and says so itself
        if ASKED not in text:
            self._mends.append(_refusing("any message", lambda messages: []))
            return
        self._adopt(
            _Habit("an assistant's turn", [[_USER, _ANSWER, _AGAIN]], [mends.empty_reasoning])
        )
        self._learn_calls()
        for habit in _turn_habits(self.has_calls):
            self._adopt(habit)
        for habit in _CALL_HABITS if self.has_calls else ():
            self._adopt(habit)

    def name_reasoning(self, key: str) -> None:
        """The template reads reasoning under another key."""

        def rename(messages: Messages) -> Messages:
            return [
                m | {key: m["reasoning_content"]} if m.get("reasoning_content") else m
                for m in messages
            ]

        self._mends.insert(0, rename)

    def escape_strings(self, quote: str) -> None:
        """The template puts quotes around a string, and leaves the rest to us."""

        def escaped(value: Any) -> Any:
            return re.sub(rf"([\\{quote}])", r"\\\1", value) if isinstance(value, str) else value

        self._mends.append(
            mends.each_arguments(lambda given: {k: escaped(v) for k, v in given.items()})
        )

    def _learn_calls(self) -> None:
        bare = [{"type": "function", "function": {"name": NAME_A}}, *TOOLS[1:]]
        self.fills_tools = self.render([_USER], bare) is None
        base = [*self._mends]
        sample = [_USER, called([call(NAME_A, "call_" + ID_A)]), result("call_" + ID_A)]
        for form in (
            [],
            [mends.string_arguments],
            [mends.null_content],
            [mends.null_content, mends.string_arguments],
        ):
            for ids in ([], [mends.short_ids], [mends.named_ids]):
                self._mends = [*base, *form, *ids, mends.named_results, mends.results_in_order]
                if self._passes(sample) and self._links(sample):
                    self.has_calls = True
                    return
        self._mends = [*base, _refusing("tool calls or their results", mends.without_calls)]

    def _links(self, sample: Messages) -> bool:
        """Whether a result names its call only as the call itself is named."""
        before, _, after = (self.render(sample, TOOLS) or "").rpartition(VALUE_A)
        name = self(sample)[-1]["tool_call_id"]
        return name not in after or name in before or after.count(name) > 1 or _own_id(after, name)

    def _adopt(self, habit: "_Habit") -> None:
        base = self._mends
        for added in [], *([mend] for mend in habit.mends):
            self._mends = [*base, *added]
            if all(self._passes(sample, in_order=habit.in_order) for sample in habit.samples):
                return
        self._mends = [*base, _refusing(habit.what, habit.mends[-1])]

    def _passes(self, sample: Messages, *, in_order: bool = False) -> bool:
        calls = [c["function"] for message in sample for c in message.get("tool_calls", ())]
        text = self.render(sample, TOOLS if calls else None) or ""
        words = [word for message in sample for word in _WORD.findall(message["content"])]
        places = [text.find(word) for word in words]
        if calls:  # the names are in the list of tools too
            after = text.split(ASKED, 1)[-1]
            values = (value for function in calls for value in function["arguments"].values())
            places += [
                0 if word in after else -1 for word in (*(c["name"] for c in calls), *values)
            ]
        return -1 not in places and (not in_order or places == sorted(places))


def _own_id(after: str, name: str) -> bool:
    """Whether the id that follows the arguments is the call's."""
    return bool(re.match(rf'[^\n<\[]*"id": ?"{re.escape(name)}"', after))


class _Habit(NamedTuple):
    what: str
    samples: Sequence[Messages]
    mends: Sequence[Mend]
    in_order: bool = False


def _refusing(what: str, mend: Mend) -> Mend:
    """Refuses the messages that `mend` would change."""

    def refuse(messages: Messages) -> Messages:
        if mend(messages) != messages:
            raise BadInput(f"this model's chat template has no place for {what}")
        return messages

    return refuse


_USER, _ANSWER, _AGAIN = turn("user", ASKED), turn("assistant", SAID), turn("user", "zqagain")
_SYSTEM, _OTHER = turn("system", "zqrule"), turn("system", "zqmore")
_CALL, _RESULT = call(NAME_A, ID_A), result(ID_A)
_CALL_HABITS = (
    _Habit(
        "several calls in a turn",
        [
            [
                _USER,
                called([_CALL, call(NAME_B, "zqidbbbbb", zqkey="zqlater")]),
                _RESULT,
                result("zqidbbbbb", "zqnext"),
            ]
        ],
        [mends.one_call_a_turn],
    ),
    _Habit(
        "text beside a call",
        [[_USER, called([_CALL], "zqaside", reasoning_content="Why"), _RESULT, _ANSWER, _AGAIN]],
        [mends.text_before_calls, mends.text_into_next],
    ),
    _Habit("a call without its result", [[_USER, called([_CALL]), _AGAIN]], [mends.answered]),
    _Habit(
        "a result apart from its call",
        [
            [_USER, _RESULT, _AGAIN],
            [_USER, called([_CALL]), _RESULT, _ANSWER, result(ID_A, "zqlate")],
        ],
        [mends.stray_results_to_user],
    ),
)


def _turn_habits(has_calls: bool) -> list[_Habit]:
    calling = [[_SYSTEM, _USER, called([_CALL]), _RESULT]] * has_calls
    rows = [_USER, _AGAIN], [_USER, _ANSWER, turn("assistant", "zqmore"), _AGAIN]
    later = [_USER, _OTHER], [_USER, _ANSWER, _OTHER, _AGAIN], [_USER, _OTHER, _ANSWER, _AGAIN]
    unasked = [[_SYSTEM, _ANSWER, _AGAIN], *([c[0], *c[2:]] for c in calling), [_SYSTEM]]
    return [
        _Habit("two turns in a row by one speaker", rows, [mends.one_in_a_row]),
        _Habit(
            "a user's turn after a result",
            [[*c[1:], _AGAIN] for c in calling],
            [mends.user_into_result],
        ),
        _Habit("a system message", [[_SYSTEM, _USER], *calling], [mends.system_to_user]),
        _Habit("two system messages", [[_SYSTEM, _OTHER, _USER]], [mends.one_system]),
        _Habit("a later system message", later, [mends.later_system_to_user], in_order=True),
        _Habit("a conversation that no user begins", unasked, [mends.user_first]),
    ]
