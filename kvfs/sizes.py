"""Byte counts as people write them. Units are binary, as in `du`."""

import re
from decimal import Decimal

from kvfs.errors import BadInput

KIB, MIB, GIB = 2**10, 2**20, 2**30
_UNITS = "BKMGTP"
_SIZE = re.compile(r"([0-9]{1,18}(?:\.[0-9]+)?)\s*(?:([KMGTP])(?:I?B)?|B)?", re.IGNORECASE)


def parse_size(text: str) -> int:
    match = _SIZE.fullmatch(text.strip())
    if match is None:
        raise BadInput(f"{text.strip()[:40]!r} is not a size: write bytes, or a size like 8G")
    number, unit = match.groups("B")
    return int(Decimal(number) * 1024 ** _UNITS.index(unit.upper()))


def format_size(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return f"{size / 1024**power:.1f}{_UNITS[power]}" if power else f"{size}B"
