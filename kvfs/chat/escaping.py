"""Keeps users' text from being read as control tokens.

Before rendering, the first character of anything that spells a control token is replaced by a
code. The rendering is then split at the template's own control tokens, and each piece between
them is restored and tokenized as plain text.
"""

import re
from typing import Any

# Printable, so that neither `tojson` nor `repr` in a template changes it.
_MARK = "\N{PALM BRANCH}"
_CODE = re.compile(f"{_MARK}([0-9]{{1,7}});")


def escape(value: Any, controls: re.Pattern[str]) -> Any:
    """Escape every string in a JSON value."""
    if isinstance(value, str):
        text = value.replace(_MARK, _code(_MARK))
        count = 1
        while count:  # one spelling can overlap another
            text, count = controls.subn(lambda found: _code(found[0][0]) + found[0][1:], text)
        return text
    if isinstance(value, dict):
        return {escape(key, controls): escape(item, controls) for key, item in value.items()}
    if isinstance(value, list):
        return [escape(item, controls) for item in value]
    return value


def restore(text: str) -> str:
    return _CODE.sub(lambda found: chr(int(found[1])), text) if _MARK in text else text


def _code(character: str) -> str:
    return f"{_MARK}{ord(character)};"
