"""Writing grammars in llguidance's dialect of Lark.

Its lexer is greedy and never goes back, so no lexeme here is the beginning of another that could
stand in its place and fail later. A lazy one ends at its first match, and wins over any other.
"""

import json
from collections.abc import Iterable

from kvfs.chat.schemas import Schema
from kvfs.guide import JSON_LAYOUT

ANY = r"(?s:.*)"
SOME_SPACE = r"/[ \n]{1,12}/?"


class Rules:
    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._lines: list[str] = []
        self._names: dict[tuple[str, bool], str] = {}
        self._count = 0

    def __str__(self) -> str:
        return "".join(f"{line}\n" for line in self._lines)

    def new_name(self) -> str:
        self._count += 1
        return f"{self._prefix}_{self._count}"

    def define(self, name: str, *alternatives: str) -> str:
        self._lines.append(f"{name}: {' | '.join(alternatives)}")
        return name

    def rule(self, body: str, *, lazy: bool = False) -> str:
        if (body, lazy) not in self._names:
            self._names[body, lazy] = name = self.new_name()
            self.define(f"{name}[lazy]" if lazy else name, body)
        return self._names[body, lazy]

    def terminal(self, body: str) -> str:
        """Only here can lexemes be intersected, and negated."""
        return self.define(self.new_name().upper(), body)

    def lazy(self, source: str) -> str:
        return self.rule(lexeme(source), lazy=True)

    def json(self, schema: Schema, **options: object) -> str:
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': JSON_LAYOUT | options})}")


def lexeme(source: str) -> str:
    return f"/{source}/" if source else '""'


def either(alternatives: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(alternatives))})"
