"""Reads arguments that stand between literals, and writes them as JSON as they come.

They have no quotes, so mostly only the schema can tell the string 5 from the number.
"""

from functools import lru_cache
from typing import NamedTuple

from kvfs.chat.cursor import Cursor, Malformed, Pattern, Reading, Sink, compiled
from kvfs.chat.format import SLOTS, Calls, Tags
from kvfs.chat.schemas import Schema, branches, member, objects, part, type_of
from kvfs.chat.spelling import beginnings, edges, literal, pattern
from kvfs.chat.values import parsed, quoted

_KEY = r'(?P<key>[^\s<>"][^<>"\n]*)'
_LONGEST_NULL = 4


class _Patterns(NamedTuple):
    keys: list[Pattern]  # each of the kind "string", "other" or "any"
    ends: list[Pattern]
    wrap: list[Pattern]
    closes: dict[bool, list[Pattern]]  # by whether the value is wrapped


def read_tagged(cursor: Cursor, calls: Calls, schema: Schema, out: Sink) -> Reading[None]:
    patterns, first = _patterns(calls), True
    shapes = objects(schema)
    out("{")
    while (found := (yield from cursor.expect(patterns.keys + patterns.ends))).kind != "end":
        key = found.match["key"].strip()
        out(f'{"" if first else ", "}"{quoted(key)}": ')
        wrapped = bool((yield from cursor.match(patterns.wrap)))
        shapes = [one for one in shapes if key in part(one, "properties")] or shapes
        options = [option for one in shapes for option in branches(member(one, key), schema)]
        value = _Value(found.kind, options, out)
        if not (yield from cursor.find(patterns.closes[wrapped], value.take)):
            raise Malformed
        value.end()
        first = False
    if cursor.cut and not found.match[0].strip():
        raise Malformed  # there may have been more to come
    out("}")


class _Value:
    """A string goes out as it comes. Anything that may be something else waits for its end."""

    def __init__(self, kind: str, options: list[Schema], out: Sink) -> None:
        self._options, self._out, self._text = options, out, ""
        self._types = {"string"} if kind == "string" else {option["type"] for option in options}
        self._may_be_string = kind != "other"
        self._streams = False

    def take(self, text: str) -> None:
        self._text += text
        sure = self._types <= {"string", "null"} and len(self._text) > _LONGEST_NULL
        if sure and not self._streams:
            self._streams = True
            self._out('"')
        if self._streams:
            self._out(quoted(self._text))
            self._text = ""

    def end(self) -> None:
        if self._streams:
            self._out('"')
        else:
            self._out(self._typed() or f'"{quoted(self._text)}"')

    def _typed(self) -> str | None:
        if (value := parsed(self._text)) is None or (kind := type_of(value[1])) == "string":
            return None
        if not self._may_be_string or "string" not in self._types:
            return value[0]
        listed = any(option.get("const") == self._text for option in self._options)
        allowed = kind in self._types or (kind == "integer" and "number" in self._types)
        return value[0] if allowed and not listed else None


@lru_cache(maxsize=16)
def _patterns(calls: Calls) -> _Patterns:
    tags = calls.arguments
    assert isinstance(tags, Tags)
    opens, spellings = pattern(tags.key_opens, loose=True), dict(tags.key_closes)
    keys = []
    for closes in dict.fromkeys(spellings.values()):
        types = {kind for kind in spellings if spellings[kind] == closes}
        kind = "other" if "string" not in types else "any" if len(types) > 1 else "string"
        space = f"(?:{edges(closes)[1]})?"
        keys.append(compiled(kind, rf"\s*{opens}\s*{_KEY}{pattern(closes, loose=True)}{space}"))
    # As little as tells the call's end from another key, since models leave out the rest.
    own = (s for s in beginnings(calls.ends.strip()) if not tags.key_opens.strip().startswith(s))
    ends = rf"\s*(?:{pattern(next(own, calls.closes), SLOTS, loose=True)}|\Z)"
    # A value ends only where another key or the call's end follows, so it may spell these too.
    closes = rf"{pattern(tags.value_closes, loose=True)}(?P<next>\s*{opens}|{ends})"
    plain = [compiled("closes", f"(?:{edges(tags.value_closes)[0]})?{closes}")]
    wraps = [literal(wrap) for wrap in tags.wraps or ()]
    return _Patterns(
        keys,
        [compiled("end", f"(?P<next>{ends})")],
        [compiled("wrap", wrap) for wrap in wraps[:1]],
        {False: plain, True: [compiled("closes", rf"{wrap}\s*{closes}") for wrap in wraps[1:]]},
    )
