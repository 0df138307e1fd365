"""The grammar of a whole reply: free text where the format has it, and calls as they must be."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from kvfs.chat.argument_grammar import argument_rules, shared_sign
from kvfs.chat.format import SLOTS, Format
from kvfs.chat.lark import ANY, SOME_SPACE, Rules, either, lexeme
from kvfs.chat.schemas import Schema
from kvfs.chat.spelling import NAME, SPACE, edges, literal, pattern
from kvfs.guide import Grammar, Part

_LAST_SPACE = r"\n{0,2}"
_TEXT = f"{lexeme('(?s:.+)')}?"


class Start(NamedTuple):
    """What the prompt has left of the reasoning."""

    is_open: bool
    may_think: bool
    in_answer: bool = False


def calling(
    form: Format, start: Start, tools: Mapping[str, Schema], *, required: bool, several: bool
) -> Grammar:
    """A reply that may call these tools, or must. After its calls it ends."""
    writer = _CallWriter(form, start, [*tools], several)
    writer.must_call() if required else writer.may_call()
    assert form.calls is not None
    parts = (
        Part(
            name := f"a{number}",
            argument_rules(name, form.calls, json.dumps(schema)),
            argument_rules(name, form.calls, "{}"),
        )
        for number, schema in enumerate(tools.values())
    )
    return Grammar(str(writer.rules), tuple(parts))


def not_calling(form: Format, start: Start, tools: Mapping[str, Schema]) -> Grammar:
    writer = _CallWriter(form, start, [*tools], several=False)
    writer.must_not_call()
    return Grammar(str(writer.rules))


def answering(form: Format, start: Start, schema: Schema) -> Grammar:
    """A reply whose answer is JSON."""
    writer, frame = _Writer(form, start), form.frame
    value = writer.rules.json(schema) + (f" {writer.next(frame.said)}?" if frame.said else "")
    spaced = f"{SOME_SPACE} {value}"
    headed = frame.says and f"{either(map(writer.next, frame.says))} {spaced}"
    writer.after_reasoning(headed or value, headed or spaced)
    return Grammar(str(writer.rules))


class _Writer:
    def __init__(self, form: Format, start: Start) -> None:
        self.rules, self.form, self.frame, self.start = Rules("r"), form, form.frame, start

    def next(self, spelling: str) -> str:
        return lexeme(SPACE + pattern(spelling, SLOTS, loose=False))

    def until(self, spelling: str) -> str:
        return self.rules.lazy(ANY + pattern(spelling, SLOTS, loose=False))

    def after_reasoning(self, at_once: str, afterwards: str, *ways_out: str) -> None:
        """A reply with nothing before a certain ending but reasoning."""
        self.rules.define("thought", f"{self.until(self.frame.thought)} {afterwards}", *ways_out)
        thinking = [f"{self.next(self.frame.thinks)} thought"] * self.start.may_think
        self.rules.define("start", *(["thought"] if self.start.is_open else [at_once, *thinking]))


class _CallWriter(_Writer):
    def __init__(self, form: Format, start: Start, names: list[str], several: bool) -> None:
        super().__init__(form, start)
        assert form.calls is not None
        self._calls, self._names, self._several = form.calls, names, several

    def must_call(self) -> None:
        self._define_calls()
        first = self._first_calls(lazy=False, openers=self._calls.opens[:1] + self._headers)
        self.rules.define(
            "called", _TEXT, f"{self.until(self.frame.thought)} {first}", *self._drafts("called")
        )
        self.after_reasoning(first, first, *self._drafts("called"))

    def may_call(self) -> None:
        self._define_calls()
        triggered = [
            f"{self.until(trigger)} {self._rest(opens.removeprefix(trigger))} call rest"
            for opens, trigger in self.form.triggers.items()
        ]
        openers = self._calls.opens if self.frame.says else self._unmarked
        first = [self._first_calls(lazy=not self.frame.says, openers=openers)] if openers else []
        self.rules.define(
            "thought", _TEXT, f"{self.until(self.frame.thought)} block", *self._drafts("thought")
        )
        self._define_blocks([_TEXT, *triggered], self.until(self.frame.thought), first)

    def must_not_call(self) -> None:
        calls = [ANY + pattern(t, SLOTS, loose=False) for t in self.form.triggers.values()]
        if not self.frame.says:
            calls += [
                self._opening(opens, name) for opens in self._unmarked for name in self._names
            ]
        safe, any_call = lexeme("(?s:.+)"), "|".join(calls)
        if calls:
            safe += f" & ~{lexeme(f'(?:{any_call}){ANY}')}"
        self.rules.define("SAFE", safe)
        closed = self.rules.rule(
            f"SAFE? {lexeme(pattern(self.frame.thought, loose=False))}", lazy=True
        )
        self.rules.define("thought", _TEXT, f"{self.until(self.frame.thought)} block")
        self._define_blocks(["SAFE?"], closed, [])

    @property
    def _unmarked(self) -> tuple[str, ...]:
        return tuple(opens for opens in self._calls.opens if opens not in self.form.triggers)

    @property
    def _headers(self) -> tuple[str, ...]:
        return self._calls.opens[1:] if self.frame.says else ()

    def _define_blocks(self, answers: list[str], closed: str, calls: list[str]) -> None:
        rules, frame = self.rules, self.frame
        if frame.says:
            rules.define("answer", *answers, f"{closed} block")
            others = [
                f"{self.next(frame.thinks)} thought",
                f"{either(map(self.next, frame.says))} answer",
                '""',
            ]
        else:
            rules.define("answer", *answers)
            others = [f"{rules.lazy(SPACE + pattern(frame.thinks, loose=False))} thought", "answer"]
        rules.define("block", *others, *calls)
        later = "answer" if self.start.in_answer else "block"
        rules.define("start", "thought" if self.start.is_open else later)

    def _define_calls(self) -> None:
        calls = self._calls
        named = (
            f"{lexeme(self._named(NAME + calls.head, name))} a{n}"
            for n, name in enumerate(self._names)
        )
        self.rules.define("call", *named)
        more = (
            f"({self._after_arguments(calls.joins, edges(calls.joins)[1] and SPACE)} call)*"
            if self._several and calls.joins is not None
            else ""
        )
        self.rules.define("rest", f"{more} {self._after_arguments(calls.closes, _LAST_SPACE)}")

    def _first_calls(self, *, lazy: bool, openers: tuple[str, ...]) -> str:
        """Calls at the start of a block. With their names, they differ from any other start."""
        wrap = self.rules.lazy if lazy else lexeme
        firsts = (
            f"{wrap(self._opening(opens, name))} a{number}"
            for opens in openers
            for number, name in enumerate(self._names)
        )
        return f"{self.rules.rule(either(firsts))} rest"

    def _drafts(self, then: str) -> list[str]:
        """A call inside the reasoning, which may go on after it."""
        opens, ends = self._calls.opens[0], self._calls.ends
        if opens not in self.form.triggers or self.frame.says:
            return []
        return [f"{self.until(opens)} call {self._after_arguments(ends)} {then}"]

    def _opening(self, opens: str, name: str) -> str:
        return SPACE + self._named(opens + NAME + self._calls.head, name)

    def _named(self, spelling: str, name: str) -> str:
        return pattern(spelling, SLOTS | {NAME: literal(name)}, loose=False)

    def _rest(self, spelling: str) -> str:
        return self.next(spelling) if spelling.strip() else '""'

    def _after_arguments(self, spelling: str, trailing: str = "") -> str:
        sign = shared_sign(self._calls)
        source = pattern(spelling.strip()[len(sign) :], SLOTS, loose=False)
        return lexeme(source and SPACE * (not sign) + source + trailing)
