"""The grammar of one tool's arguments, from its schema and the format's notation."""

import json
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from kvfs.chat.format import Brackets, Calls, Tags
from kvfs.chat.lark import ANY, Rules, either, lexeme
from kvfs.chat.schemas import Schema, branches, member, objects, part
from kvfs.chat.spelling import SPACE, edges, literal, pattern
from kvfs.chat.values import JSON

# Takes the keys that it is for, or those that it is not for, and their values' schema.
Pair = Callable[["_Keys", Schema], str]

_MOST_KEYS = 64  # llguidance counts them in the bits of one number
_PYTHON_DICT = Brackets("{", "'", ":", "'")
_BARE_KEY = r"""[^\s:=,'"<(){}\[\]][^:=,(){}\[\]\n]{0,127}"""
_OF_SCALARS = {"type", "const", "minLength", "maxLength", "pattern", "format", "multipleOf"}
_OF_SCALARS |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_BEYOND_LLGUIDANCE = re.compile(r"\(\?<?[=!]|\\[1-9bBk]")  # looking around, and back


class _Keys(NamedTuple):
    names: Sequence[str]
    others: bool = False  # it is any key but these


@lru_cache(maxsize=1024)
def argument_rules(name: str, calls: Calls, schema: str) -> str:
    """Defines the rule `name`. The schema is JSON, so that a repeated request finds this done."""
    rules, root = Rules(name), json.loads(schema)
    if isinstance(calls.arguments, Tags):
        rules.define(name, _Tagged(rules, root, calls).arguments())
    else:
        rules.define(name, _Bracketed(rules, root, calls.arguments).arguments())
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
    def __init__(self, rules: Rules, root: Schema) -> None:
        self.rules, self.root = rules, root

    def options(self, schema: Schema) -> list[Schema]:
        """Keywords that cannot be enforced are passed over."""
        return [
            one | {"pattern": None} if _BEYOND_LLGUIDANCE.search(str(one.get("pattern"))) else one
            for one in branches(schema, self.root)
        ]

    def pairs(self, schema: Schema, pair: Pair, separator: str) -> str:
        """In any order, each once, with all that are required, and no other unless it says so."""
        listed = schema.get("required")
        required = [*dict.fromkeys(map(str, listed))] if isinstance(listed, list) else []
        keys = [*dict.fromkeys([*required, *part(schema, "properties")])]
        items = [(pair(_Keys([key]), member(schema, key)), _once(n)) for n, key in enumerate(keys)]
        if _is_open(schema):
            items.append((pair(_Keys(keys, others=True), member(schema, None)), "_"))
        if not items:
            return '""'
        done = f'"" %if is_ones([0:{min(len(required), _MOST_KEYS)}])' if required else '""'
        first, rest = self.rules.new_name(), self.rules.new_name()
        for name, lead in (first, ""), (rest, separator):
            self.rules.define(f"{name}::_", done, *(f"{lead} {i} {rest}::{to}" for i, to in items))
        return f"{first}::0x0"

    def key(self, keys: _Keys, around: str, spelt: Callable[[str], str], free: str) -> str:
        """`around` is a pattern with a NUL where the key stands, and `free` one for any key."""
        named = lexeme(around.replace("\0", f"(?:{'|'.join(map(spelt, keys.names))})"))
        if not keys.others:
            return named
        anything = lexeme(around.replace("\0", f"(?:{free})"))
        return self.rules.terminal(f"{anything} & ~{named}") if keys.names else anything

    def raw_text(self, schema: Schema, character: str = "(?s:.)") -> str:
        """A string as it is, for a lazy rule that ends it."""
        if "const" in schema:
            return lexeme(literal(schema["const"]))
        limits = [lexeme(character + _length(schema))]
        if isinstance(source := schema.get("pattern"), str):
            inner = re.sub(r"\\.|/", lambda m: r"\/" if m[0] == "/" else m[0], source)
            lead, trail = ANY * (not inner.startswith("^")), ANY * (not inner.endswith("$"))
            limits.append(lexeme(f"{lead}(?:{inner.removeprefix('^').removesuffix('$')}){trail}"))
        return f"({' & '.join(limits)})"


class _Tagged(_Writer):
    def __init__(self, rules: Rules, root: Schema, calls: Calls) -> None:
        super().__init__(rules, root)
        assert isinstance(calls.arguments, Tags)
        self._tags, self._sign = calls.arguments, shared_sign(calls)
        self._json = _Bracketed(rules, root, JSON)
        self._next = self._sign and SPACE + literal(self._sign)
        self._space = edges(self._tags.value_closes)[0]
        self._closes = pattern(self._tags.value_closes, loose=False) + self._next

    def arguments(self) -> str:
        shapes = (self.pairs(shape, self._pair, "") for shape in objects(self.root))
        return f"{lexeme(self._next)} {either(shapes)}"

    def _pair(self, keys: _Keys, schema: Schema) -> str:
        tags, sign, options = self._tags, self._sign, self.options(schema)
        opens = SPACE * (not sign) + pattern(tags.key_opens.strip()[len(sign) :], loose=False)
        key_closes = dict(tags.key_closes)

        def keyed(option: Schema) -> str:
            text = key_closes.get("number" if option["type"] == "integer" else option["type"] or "")
            texts = dict.fromkeys([text] if text else key_closes.values())
            after = "|".join(pattern(one, loose=False) + edges(one)[1] for one in texts)
            key = self.key(keys, f"{opens}\0(?:{after})", literal, r'[^\s<>"][^<>"\n]{0,127}')
            return f"{key} {self._value(option)}"

        # Beside free text, the lexer would never get to another value's end.
        if any(map(_is_free_text, options)) and len(set(key_closes.values())) == 1:
            options = [one for one in options if _is_free_text(one) or one["type"] == "null"]
        return self.rules.rule(either(map(keyed, options)))

    def _value(self, option: Schema) -> str:
        kind, space = option["type"], self._space
        ends = f"(?:{space})?{self._closes}" if space else self._closes
        if kind in ("string", None):
            return self._string(option)
        if kind == "boolean" and "const" not in option:
            return lexeme(f"(?:[tT]rue|[fF]alse){ends}")  # some templates spell it as Python
        if kind == "null":
            return lexeme(f"(?:null|None){ends}")
        return f"{self._json.typed(option)} {lexeme(ends)}"

    def _string(self, option: Schema) -> str:
        text = self.raw_text(option)
        ways = [f"{text} {lexeme(self._space + self._closes)}"]
        if self._space and "minLength" not in option:  # in which that whitespace would count
            # Models may leave it out. But XML that has opened such an element is closing its own.
            element = literal(self._tags.value_closes.strip().replace("/", "").rstrip(">"))
            ways.append(f"({text} & ~{lexeme(ANY + element + ANY)}) {lexeme(self._closes)}")
        return self.rules.rule(" | ".join(ways), lazy=True)


class _Bracketed(_Writer):
    """llguidance's own JSON would hold an object's keys to the schema's order."""

    def __init__(self, rules: Rules, root: Schema, notation: Brackets) -> None:
        super().__init__(rules, root)
        self._notation = notation
        self._inner = _Bracketed(rules, root, _PYTHON_DICT) if notation.opens == "(" else self
        self._values: dict[str, str] = {}  # by schema, which may hold itself

    def arguments(self) -> str:
        return either(self._object(shape, SPACE) for shape in objects(self.root))

    def typed(self, schema: Schema) -> str:
        kind, notation = schema["type"], self._notation
        if kind in ("object", "array") and "const" not in schema:
            return self._inner._object(schema) if kind == "object" else self._inner._array(schema)
        if kind == "string" and not notation.escapes:
            quote = lexeme(literal(notation.quote))
            return f"{quote} {self.rules.rule(f'{self.raw_text(schema)} {quote}', lazy=True)}"
        if kind == "string" and not notation.is_json:
            return either(self._python_string(schema, quote) for quote in "'\"")
        if kind in ("boolean", "null") and not (notation.is_json or "const" in schema):
            return lexeme("[tT]rue|[fF]alse" if kind == "boolean" else "null|None")
        known = {key: value for key, value in schema.items() if key in _OF_SCALARS}
        return self.rules.json(
            {key: value for key, value in known.items() if value is not None or key == "const"},
            lenient=True,
            json_allow_general_unicode_escapes=True,
        )

    def _object(self, schema: Schema, lead: str = "") -> str:
        opens, closes = literal(self._notation.opens), literal(self._notation.closes)
        pairs = self.pairs(schema, self._pair, '","')
        return f"{lexeme(lead + opens)} {pairs} {lexeme(SPACE + closes)}"

    def _pair(self, keys: _Keys, schema: Schema) -> str:
        notation, free = self._notation, _BARE_KEY
        if notation.key_quote:
            quotes = '"' if notation.is_json else "'\""
            free = "|".join(rf"{q}(?:[^{q}\\\x00-\x1f]|\\[\\{q}nt])*{q}" for q in quotes)
        head = self.key(keys, f"{SPACE}\0{literal(notation.assigns)} ?", self._spelt, free)
        return self.rules.rule(f"{head} {self._value(schema)}")

    def _spelt(self, key: str) -> str:
        notation = self._notation
        if not notation.key_quote:
            return literal(key if re.fullmatch(_BARE_KEY, key) else key.join([notation.quote] * 2))
        spelt = literal(json.dumps(key, ensure_ascii=False))
        return spelt if notation.is_json else f"{spelt}|{literal(repr(key))}"

    def _value(self, schema: Schema) -> str:
        if (known := json.dumps(schema)) not in self._values:
            self._values[known] = name = self.rules.new_name()
            options = [typed for one in self.options(schema) for typed in _with_a_type(one)]
            self.rules.define(name, *dict.fromkeys(map(self.typed, options)))
        return self._values[known]

    def _python_string(self, schema: Schema, quote: str) -> str:
        plain = rf"[^{quote}\\]"
        if "const" in schema:
            inside = literal(re.sub(rf"[{quote}\\]", r"\\\g<0>", schema["const"]))
        elif any(schema.get(key) is not None for key in ("minLength", "maxLength", "pattern")):
            text = self.raw_text(schema, rf"(?:{plain}|\\[\\{quote}nt])")
            return f"{lexeme(quote)} {self.rules.rule(f'{text} {lexeme(quote)}', lazy=True)}"
        elif self._inner is self:
            inside = rf"(?:{plain}|\\(?s:.))*"
        else:  # the templates escape no quote, so one that cannot be the end is text
            inside = rf"(?:{plain}|\\(?s:.)|{quote}+[^,)\]{quote}\\])*{quote}*"
        return lexeme(quote + inside + quote)

    def _array(self, schema: Schema) -> str:
        listed = schema.get("prefixItems", schema.get("items"))  # by place, which is passed over
        each = {} if isinstance(listed, list) else part(schema, "items")
        item, least, most = self._value(each), *_limits(schema, "Items")
        more = f"{{{max(least - 1, 0)},{'' if most is None else max(most - 1, 0)}}}"
        items = f"{item} ({lexeme(',' + SPACE)} {item}){more}" if most != 1 else item
        inside = "" if most == 0 else f"({items}){'' if least else '?'}"
        return f"{lexeme(literal('[') + SPACE)} {inside} {lexeme(SPACE + literal(']'))}"


def _once(number: int) -> str:
    return f"set_bit({number}) %if bit_clear({number})" if number < _MOST_KEYS else "_"


def _is_open(schema: Schema) -> bool:
    extra = schema.get("additionalProperties", "properties" not in schema)
    return extra is not False or "patternProperties" in schema


def _is_free_text(schema: Schema) -> bool:
    return schema["type"] in ("string", None) and not ("const" in schema or schema.get("pattern"))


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
