"""A format's literal text: cutting it into atoms, comparing it, and matching it.

A spelling is text as a template writes it, with a slot wherever a call has something of its own.
"""

import re
from collections.abc import Mapping
from itertools import takewhile

NAME, ID, INDEX, CHANNEL = "\x01", "\x02", "\x03", "\x04"
# Room for an indent, but not for a model to idle in.
SPACE = r"[ \n]{0,12}"

_MARKER = r'<[^<>\s"=\x01-\x04]+>|\[/?[A-Z_ ]+\]'
_ATOM = re.compile(rf"{_MARKER}|\w+|.", re.DOTALL)
_WORD = re.compile(r"[\w\x01-\x03]")


def atoms(spelling: str) -> list[str]:
    """Markers, like `<tool_call>` and `[ARGS]`, then words, then single characters."""
    return _ATOM.findall(spelling)


def markers(spelling: str) -> list[str]:
    return re.findall(_MARKER, spelling)


def shared_start(a: str, b: str) -> str:
    return "".join(_shared(atoms(a), atoms(b)))


def shared_end(a: str, b: str) -> str:
    return "".join(reversed(_shared(atoms(a)[::-1], atoms(b)[::-1])))


def beginnings(spelling: str) -> list[str]:
    """Those that end in a marker, and then the whole."""
    ends = [found.end() for found in re.finditer(_MARKER, spelling)]
    return [spelling[:end] for end in (*ends, len(spelling))]


def literal(text: str) -> str:
    """As a regular expression that Python and llguidance read alike."""
    return re.sub(r"[^\w\x80-\U0010ffff]", lambda found: rf"\x{ord(found[0]):02x}", text)


def pattern(spelling: str, slots: Mapping[str, str] | None = None, *, loose: bool) -> str:
    """Without the whitespace at its ends. Models vary whitespace, so it is never exact.

    A loose pattern is for reading, and takes any. The other is for constraining, and takes a little
    where the template has some, or beside a marker.
    """
    pieces, last, gap = [], "", 0
    for atom in atoms(spelling.strip()):
        if atom.isspace():
            gap += 1
            continue
        between_words = bool(_WORD.match(last) and _WORD.match(atom))
        if not last or (between_words and not gap) or CHANNEL in (last, atom):
            pass
        elif loose:
            pieces.append(r"\s+" if between_words else r"\s*")
        elif gap or markers(last + " " + atom):
            pieces.append(rf"[ \n]{{{int(between_words)},{gap + 1}}}")
        pieces.append((slots or {}).get(atom) or literal(atom))
        last, gap = atom, 0
    return "".join(pieces)


def edges(spelling: str) -> tuple[str, str]:
    """The whitespace at its start and at its end, as patterns."""
    lead, trail = spelling.removesuffix(spelling.lstrip()), spelling.removeprefix(spelling.rstrip())
    return literal(lead), literal(trail)


def _shared(a: list[str], b: list[str]) -> list[str]:
    return [x for x, _ in takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False))]
