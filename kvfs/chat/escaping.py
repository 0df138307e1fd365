"""Keeps users' text from being read as a template's markers.

Before rendering, the first character of anything that spells one is replaced by a code. The
rendering is then split at the template's own control tokens, and each piece between them is
restored and tokenized as plain text. llama.cpp finds a user-defined token even in plain text, so
there the code also cuts the piece in two.
"""

import re
from collections.abc import Collection
from typing import Any

# Printable, so that neither `tojson` nor `repr` in a template changes it.
_MARK = "\N{PALM BRANCH}"
_CODE = re.compile(f"{_MARK}([0-9]{{1,7}});")
_CUT = f"{_MARK}!"


class Escaper:
    def __init__(self, controls: Collection[str], user_defined: Collection[str] = ()) -> None:
        self._cuts = set(user_defined)
        longest_first = sorted({*controls, *user_defined}, key=len, reverse=True)
        self._spellings = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        firsts = {_MARK, *(spelling[0] for spelling in longest_first if spelling)}
        self._suspect = re.compile(f"[{re.escape(''.join(firsts))}]").search

    def __call__(self, value: Any) -> Any:
        """A copy of a JSON value with every string escaped."""
        if isinstance(value, str):
            if not self._suspect(value):
                return value
            text = value.replace(_MARK, _code(_MARK))
            count = 1
            while count:  # one spelling can overlap another
                text, count = self._spellings.subn(self._escaped, text)
            return text
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        return [self(item) for item in value] if isinstance(value, list) else value

    def _escaped(self, found: re.Match[str]) -> str:
        return _code(found[0][0]) + _CUT * (found[0] in self._cuts) + found[0][1:]


def restore(text: str) -> list[str]:
    """In the pieces that must be tokenized apart."""
    if _MARK not in text:
        return [text]
    return [_CODE.sub(lambda found: chr(int(found[1])), piece) for piece in text.split(_CUT)]


def _code(character: str) -> str:
    return f"{_MARK}{ord(character)};"
