"""Reads values in JSON's, Python's or Gemma's notation, and writes them as JSON as they come."""

import json
import re
from contextlib import suppress
from typing import Any

from kvfs.chat.cursor import Cursor, Malformed, Pattern, Reading, Sink, compiled
from kvfs.chat.format import Brackets
from kvfs.chat.spelling import literal

JSON = Brackets("{", '"', ":", '"')

_MOST_DEPTH = 64
_WORDS = {"True": "true", "False": "false", "None": "null"}
_NUMBER = r"-?(?:0|[1-9][0-9]{0,999})(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?"
_SCALAR = compiled("scalar", rf"\s*({_NUMBER}|true|false|null|{'|'.join(_WORDS)})")
_BARE_KEY = compiled("bare", r"""\s*([^\s:=,'"<(){}\[\]][^:=,(){}\[\]\n]*)""")
_COMMA = compiled("comma", r"\s*,")
_ESCAPE = compiled("escape", r"(?s)\\(?:u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|u\w{4}|.)")
_SURROGATE = re.compile("[\ud800-\udfff]")
# The templates of Python calls write a string as it is, so only what follows can show its end.
_AFTER_PYTHON_STRING = r"\s*(?:,\s*[\w.\-]+\s*=|\)\s*(?:\]|,\s*[\w.\-]+\s*\(|\Z))"
_AFTER_MARKED_STRING = r"\s*[,:}\]]"


def quoted(text: str) -> str:
    """As it stands inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def parsed(text: str) -> tuple[str, Any] | None:
    """A whole text as JSON and as a value, or None if it is none."""
    cursor, pieces = Cursor(text, ended=True), list[str]()
    with suppress(Malformed):
        next(Values(cursor, JSON, pieces.append).value(), None)
        if cursor.is_spent:
            return "".join(pieces), json.loads("".join(pieces))
    return None


class Values:
    def __init__(self, cursor: Cursor, notation: Brackets, out: Sink) -> None:
        self._cursor, self._notation, self._out = cursor, notation, out
        quotes = dict.fromkeys(('"', "'", notation.quote))
        self._quote = compiled("quote", rf"\s*({'|'.join(map(literal, quotes))})")

    def arguments(self) -> Reading[None]:
        notation = self._notation
        yield from self._cursor.expect([_sign(notation.opens)])
        follows = _AFTER_PYTHON_STRING if notation.opens == "(" else ""
        yield from self._pairs(notation.assigns, notation.closes, 1, follows)

    def value(self, depth: int = 0, follows: str = "") -> Reading[None]:
        if depth > _MOST_DEPTH:
            raise Malformed
        kind, match = yield from self._cursor.expect([self._quote, _SCALAR, _sign("["), _sign("{")])
        if kind == "quote":
            yield from self._string(match[1], follows)
        elif kind == "scalar":
            self._out(_WORDS.get(match[1], match[1]))
        elif kind == "{":
            yield from self._pairs(":", "}", depth + 1)
        else:
            self._out("[")
            first = True
            while (yield from self._goes_on("]", first)):
                yield from self.value(depth + 1)
                first = False
            self._out("]")

    def _pairs(self, assigns: str, closes: str, depth: int, follows: str = "") -> Reading[None]:
        self._out("{")
        first = True
        while (yield from self._goes_on(closes, first)):
            kind, match = yield from self._cursor.expect([self._quote, _BARE_KEY])
            if kind == "quote":
                yield from self._string(match[1], "")
            else:
                self._out(f'"{quoted(match[1].strip())}"')
            yield from self._cursor.expect([_sign(assigns)])
            self._out(": ")
            yield from self.value(depth, follows)
            first = False
        self._out("}")

    def _goes_on(self, closes: str, first: bool) -> Reading[bool]:
        """Whether another item follows. A comma may stand after the last."""
        comma = not first and (yield from self._cursor.match([_COMMA]))
        if (yield from self._cursor.match([_sign(closes)])):
            return False
        if not (first or comma):
            raise Malformed
        self._out("" if first else ", ")
        return True

    def _string(self, quote: str, follows: str) -> Reading[None]:
        def take(text: str) -> None:
            self._out(quoted(text))

        follows = follows if len(quote) == 1 else _AFTER_MARKED_STRING
        patterns = [compiled("end", f"{literal(quote)}(?P<next>{follows})")]
        patterns += [_ESCAPE] if len(quote) == 1 else []
        self._out('"')
        while found := (yield from self._cursor.find(patterns, take)):
            if found.kind == "end":
                self._out('"')
                return
            take(_unescaped(found.match[0]))
        raise Malformed


def _sign(sign: str) -> Pattern:
    return compiled(sign, rf"\s*{literal(sign)}")


def _unescaped(escape: str) -> str:
    """One that means nothing stays as it is, as in Python."""
    try:
        return _SURROGATE.sub("\N{REPLACEMENT CHARACTER}", json.loads(f'"{escape}"'))
    except ValueError:
        return "'" if escape == r"\'" else escape
