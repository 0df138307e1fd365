"""The patterns by which a format's reply is read."""

from functools import lru_cache
from typing import NamedTuple

from kvfs.chat.cursor import Pattern, compiled
from kvfs.chat.format import SLOTS, Brackets, Calls, Format
from kvfs.chat.spelling import ID, NAME, atoms, literal, pattern

# The kinds of pattern. An object is a call as one JSON object, in other than the template's way.
THINKS, THOUGHT, SAYS, CALL, OBJECT = "thinks", "thought", "says", "call", "object"


class Signs(NamedTuple):
    at_start: list[Pattern]  # of the reply, or of one of its blocks
    in_answer: list[Pattern]
    thought: list[Pattern]
    calls: list[Pattern]  # those that count anywhere
    joins: dict[str, list[Pattern]]  # by the kind of the call before
    closes: dict[str, list[Pattern]]


@lru_cache(maxsize=64)
def signs(form: Format, odd_characters: str | None) -> Signs:
    """`odd_characters` are those in the tools' names that are not usual, or None without tools."""
    frame, calls = form.frame, form.calls if odd_characters is not None else None
    framing = {frame.thinks: THINKS, frame.thought: THOUGHT, frame.said: THOUGHT}
    framing |= dict.fromkeys(frame.says, SAYS)
    sources = {pattern(text, loose=True): kind for text, kind in framing.items() if text}
    at_start = [compiled(kind, rf"\s*{source}") for source, kind in sources.items()]
    # A marker with a bar is no text that an answer could mean.
    in_answer = [
        compiled(kind, pattern(text, loose=True))
        for text, kind in framing.items()
        if text and kind != SAYS and ("|" in text or text == frame.said)
    ]
    thought = [compiled(THOUGHT, pattern(frame.thought, loose=True))]
    if calls is None:
        return Signs(at_start, in_answer, thought, [], {}, {})
    slots = SLOTS | {NAME: rf"(?P<name>[\w.\-{literal(odd_characters or '')}]{{1,256}})"}
    slots[ID] = r"[\w.:\-]{0,64}"
    anywhere = []
    for opens in calls.opens:
        commits = len(form.triggers.get(opens, opens)) or None
        at_start += _openers(calls, opens, slots, r"\s*", commits)
        anywhere += _openers(calls, opens, slots, "", commits) if opens in form.triggers else []
    joins, closes = {}, {}
    # An object is read up to its closing brace, which is the first of these spellings' own.
    for kind, read in (CALL, ""), (OBJECT, "".join(calls.closes.partition("}")[:2])):
        between, last = (calls.joins or "").removeprefix(read), calls.closes.removeprefix(read)
        joins[kind] = [] if calls.joins is None else _openers(calls, between, slots, r"\s*", 1)
        closes[kind] = [
            compiled("closes", _any_beginning(last, slots)),
            compiled("closes", rf"\s*{pattern(last, slots, loose=True)}", 1),
        ]
    return Signs(at_start, in_answer + anywhere, thought, anywhere, joins, closes)


def _openers(
    calls: Calls, opens: str, slots: dict[str, str], lead: str, commits: int | None
) -> list[Pattern]:
    source, arguments = pattern(opens + NAME + calls.head, slots, loose=True), calls.arguments
    if not isinstance(arguments, Brackets):
        return [compiled(CALL, lead + source, commits)]
    found = [compiled(CALL, rf"{lead}{source}(?P<next>\s*{literal(arguments.opens)})", commits)]
    before, brace, _ = opens.rpartition("{")
    if brace and arguments.is_json:
        source = pattern(before, slots, loose=True)
        found.append(compiled(OBJECT, rf"{lead}{source}(?P<next>\s*\{{)"))
    return found


def _any_beginning(spelling: str, slots: dict[str, str]) -> str:
    solid = [atom for atom in atoms(spelling) if not atom.isspace()]
    return "".join(rf"(?:\s*{slots.get(a) or literal(a)}" for a in solid) + ")?" * len(solid)
