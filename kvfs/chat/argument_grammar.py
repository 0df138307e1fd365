"""The grammar of one tool's arguments, from its schema and the format's notation."""

import json
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from kvfs.chat.format import Brackets, Calls, Tags
from kvfs.chat.lark import ANY, SOME_SPACE, Rules, either, lexeme
from kvfs.chat.schemas import Schema, branches, part
from kvfs.chat.spelling import SPACE, edges, literal, pattern

# Takes a key as a pattern, and its schema.
Pair = Callable[[str, Schema], str]

_ANY_KEY = r"[A-Za-z_][A-Za-z0-9_.\-]{0,63}"
_MOST_KEYS = 64  # llguidance counts them in the bits of one number
_COMBINING = {"anyOf", "oneOf", "allOf", "patternProperties", "minProperties", "maxProperties"}


@lru_cache(maxsize=1024)
def argument_rules(name: str, calls: Calls, schema: str) -> str:
    """Defines the rule `name`. The schema is JSON, so that a repeated request finds this done."""
    writer = _Tagged if isinstance(calls.arguments, Tags) else _Bracketed
    rules = Rules(name)
    rules.define(name, writer(rules, calls, json.loads(schema)).arguments())
    return str(rules)


def shared_sign(calls: Calls) -> str:
    """The first character of all that can follow a tagged value, if they have the same.

    It counts as a part of the value's end, so that a value can hold the rest of that.
    """
    if not isinstance(calls.arguments, Tags):
        return ""
    following = calls.arguments.key_opens, calls.closes, calls.joins or calls.closes
    signs = {text.strip()[:1] for text in following}
    return signs.pop() if len(signs) == 1 else ""


class _Writer:
    def __init__(self, rules: Rules, calls: Calls, root: Schema) -> None:
        self.rules, self.calls, self.root = rules, calls, root

    @property
    def top(self) -> Schema:
        options = branches(self.root, self.root)
        return options[0] if len(options) == 1 else {}

    def json(self, schema: Schema) -> str:
        """Keywords that cannot be enforced are passed over."""
        refers = "$ref" in json.dumps(schema)
        known = {key: self.root[key] for key in ("$defs", "definitions") if key in self.root}
        return self.rules.json(
            known | schema if refers else schema,
            lenient=True,
            json_allow_general_unicode_escapes=True,
        )

    def pairs(self, schema: Schema, pair: Pair, separator: str) -> str:
        """In any order, each once, with all that are required, and no other unless it says so."""
        listed = schema.get("required")
        required = [*dict.fromkeys(map(str, listed))] if isinstance(listed, list) else []
        keys = [*dict.fromkeys([*required, *part(schema, "properties")])]
        if len(keys) > _MOST_KEYS:
            return self.pairs({}, pair, separator)
        items = [
            (pair(key, part(schema, "properties", key)), f"set_bit({n}) %if bit_clear({n})")
            for n, key in enumerate(keys)
        ]
        if _is_open(schema):
            items.append((pair("", part(schema, "additionalProperties")), "_"))
        if not items:
            return '""'
        done = f'"" %if is_ones([0:{len(required)}])' if required else '""'
        first, rest = self.rules.new_name(), self.rules.new_name()
        for name, lead in (first, ""), (rest, separator):
            self.rules.define(f"{name}::_", done, *(f"{lead} {i} {rest}::{to}" for i, to in items))
        return f"{first}::0x0"

    def raw_string(self, schema: Schema, ends: str, character: str = "(?s:.)") -> str:
        """Text as it is, up to the first match of `ends`."""
        if "const" in schema:
            return lexeme(literal(schema["const"]) + ends)
        limits = [lexeme(character + _length(schema))]
        if isinstance(source := schema.get("pattern"), str):
            inner = re.sub(r"\\.|/", lambda m: r"\/" if m[0] == "/" else m[0], source)
            lead, trail = ANY * (not inner.startswith("^")), ANY * (not inner.endswith("$"))
            limits.append(lexeme(f"{lead}(?:{inner.removeprefix('^').removesuffix('$')}){trail}"))
        return self.rules.rule(f"({' & '.join(limits)}) {lexeme(ends)}", lazy=True)


class _Tagged(_Writer):
    def arguments(self) -> str:
        sign = shared_sign(self.calls)
        return f"{lexeme(sign and SPACE + literal(sign))} {self.pairs(self.top, self._pair, '')}"

    def _pair(self, key: str, schema: Schema) -> str:
        tags, sign = self.calls.arguments, shared_sign(self.calls)
        assert isinstance(tags, Tags)
        opens = SPACE * (not sign) + pattern(tags.key_opens.strip()[len(sign) :], loose=False)
        space, key_closes = edges(tags.value_closes)[0], dict(tags.key_closes)
        closes = pattern(tags.value_closes, loose=False) + (sign and SPACE + literal(sign))
        options, alternatives = branches(schema, self.root), []

        def keyed(kind: str | None, value: str) -> str:
            text = key_closes.get("number" if kind == "integer" else kind or "")
            texts = dict.fromkeys([text] if text else key_closes.values())
            after = "|".join(pattern(one, loose=False) + edges(one)[1] for one in texts)
            return f"{lexeme(f'{opens}{literal(key) or _ANY_KEY}(?:{after})')} {value}"

        for option in options:
            kind, ends = option["type"], f"(?:{space})?{closes}" if space else closes
            if kind in ("string", None):
                exact = "minLength" in option  # or that whitespace would count
                value = self.raw_string(option, space + closes if exact else ends)
            elif kind == "boolean" and "const" not in option:
                value = lexeme(f"(?:[tT]rue|[fF]alse){ends}")  # some templates spell it as Python
            elif kind == "null":
                value = lexeme(f"(?:null|None){ends}")
            else:
                value = f"{self.json(option)} {lexeme(ends)}"
            alternatives.append((kind, value))
        # Beside free text, the lexer would never get to another value's end.
        free = [a for a, o in zip(alternatives, options, strict=True) if _is_free_text(o)]
        if free and len(set(key_closes.values())) == 1:
            alternatives = free + [a for a in alternatives if a[0] == "null"]
        return self.rules.rule(either(keyed(*alternative) for alternative in alternatives))


class _Bracketed(_Writer):
    def __init__(self, rules: Rules, calls: Calls, root: Schema) -> None:
        super().__init__(rules, calls, root)
        assert isinstance(calls.arguments, Brackets)
        self._notation = calls.arguments
        self._values: dict[str, str] = {}  # by schema, which may hold itself

    def arguments(self) -> str:
        top = self.top
        if self._notation.is_json and (_is_open(top) or _COMBINING & self.root.keys()):
            return f"{SOME_SPACE} {self.json(self.root | {'type': 'object'})}"
        return self._object(top, SPACE)

    def _object(self, schema: Schema, lead: str = "") -> str:
        opens, closes = literal(self._notation.opens), literal(self._notation.closes)
        pairs = self.pairs(schema, self._pair, '","')
        return f"{lexeme(lead + opens)} {pairs} {lexeme(SPACE + closes)}"

    def _pair(self, key: str, schema: Schema) -> str:
        notation = self._notation
        spelt = json.dumps(key, ensure_ascii=False) if notation.key_quote else key
        if not (notation.key_quote or re.fullmatch(r"[^:=,(){}\[\]\n<'\"]*", key)):
            spelt = notation.quote + key + notation.quote
        head = f"{SPACE}{literal(spelt) or _ANY_KEY}{literal(notation.assigns)} ?"
        value = self.json(schema) if notation.is_json else self._value(schema)
        return self.rules.rule(f"{lexeme(head)} {value}")

    def _value(self, schema: Schema) -> str:
        if (known := json.dumps(schema)) not in self._values:
            self._values[known] = name = self.rules.new_name()
            options = [o for one in branches(schema, self.root) for o in _with_a_type(one)]
            self.rules.define(name, *dict.fromkeys(map(self._typed, options)))
        return self._values[known]

    def _typed(self, schema: Schema) -> str:
        kind, notation = schema["type"], self._notation
        if kind == "string" and notation.escapes:
            return either(self._python_string(schema, quote) for quote in "'\"")
        if kind == "string":
            return f"{lexeme(quote := literal(notation.quote))} {self.raw_string(schema, quote)}"
        if kind in ("boolean", "null") and "const" not in schema:
            return lexeme("[tT]rue|[fF]alse" if kind == "boolean" else "null|None")
        if kind == "array" and notation.escapes and _is_of_plain_strings(schema):
            return self._array(schema)  # which models quote as Python does
        if kind not in ("object", "array") or notation.escapes:
            return self.json(schema)
        return self._object(schema) if kind == "object" else self._array(schema)

    def _python_string(self, schema: Schema, quote: str) -> str:
        plain = rf"[^{quote}\\]"
        if "const" in schema:
            inside = literal(re.sub(rf"[{quote}\\]", r"\\\g<0>", schema["const"]))
        elif {"minLength", "maxLength", "pattern"} & schema.keys():
            return f"{lexeme(quote)} {self.raw_string(schema, quote, plain)}"
        else:  # the templates escape no quote, so one that cannot be the end is text
            inside = rf"(?:{plain}|\\(?s:.)|{quote}+[^,)\]{quote}\\])*{quote}*"
        return lexeme(quote + inside + quote)

    def _array(self, schema: Schema) -> str:
        item, least, most = self._value(part(schema, "items")), *_limits(schema, "Items")
        more = f"{{{max(least - 1, 0)},{'' if most is None else max(most - 1, 0)}}}"
        items = f"{item} ({lexeme(', ?')} {item}){more}" if most != 1 else item
        return '"[" "]"' if most == 0 else f'"[" ({items}){"" if least else "?"} "]"'


def _is_open(schema: Schema) -> bool:
    extra = schema.get("additionalProperties", "properties" not in schema)
    return extra is not False


def _is_free_text(schema: Schema) -> bool:
    return schema["type"] in ("string", None) and not {"const", "pattern"} & schema.keys()


def _is_of_plain_strings(schema: Schema) -> bool:
    return part(schema, "items").get("type") == "string"


def _with_a_type(schema: Schema) -> list[Schema]:
    kinds = "string", "number", "boolean", "null", "array", "object"
    return [schema] if schema["type"] else [schema | {"type": kind} for kind in kinds]


def _limits(schema: Schema, of: str) -> tuple[int, int | None]:
    def limit(key: str) -> Any:
        return schema[key] if type(schema.get(key)) is int else None

    return limit(f"min{of}") or 0, limit(f"max{of}")


def _length(schema: Schema) -> str:
    least, most = _limits(schema, "Length")
    return f"{{{least},{'' if most is None else most}}}"
