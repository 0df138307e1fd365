"""Qwen XML: a `function` element with a `parameter` element for each argument."""

import re
from typing import Any

from kvfs.chat.families.family import Family, Schemas
from kvfs.chat.messages import Function
from kvfs.errors import BadInput
from kvfs.inputs import read_json

_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
# A value ends only where the next parameter or the function does, so it may quote these tags.
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>(.*?)</parameter>(?=\s*(?:<parameter=|$))", re.S)
# Templates write these with Python's spelling, and their models have learnt it.
_PYTHON = {"True": True, "False": False, "None": None}


def parse(body: str, schemas: Schemas) -> Function | None:
    if not (function := _FUNCTION.fullmatch(body.strip())):
        return None
    name, inside = function[1], function[2].rstrip()
    arguments, position = {}, 0
    while position < len(inside):
        if not (parameter := _PARAMETER.match(inside, position)):
            return None
        text = parameter[2].removeprefix("\n").removesuffix("\n")
        schema = _field(_field(schemas.get(name), "properties"), parameter[1])
        arguments[parameter[1]] = _value(text, _types(schema))
        position = parameter.end()
    return Function(name=name, arguments=arguments)


def _field(schema: Any, name: str) -> Any:
    return schema.get(name) if isinstance(schema, dict) else None


def _types(schema: Any) -> list[Any]:
    choices = _field(schema, "anyOf") or _field(schema, "oneOf")
    if isinstance(choices, list):
        return [kind for choice in choices for kind in _types(choice)]
    kind = _field(schema, "type")
    return kind if isinstance(kind, list) else [kind]


def _value(text: str, types: list[Any]) -> Any:
    """The format has no quotes, so only the schema can tell the string 5 from the number."""
    try:
        value = _PYTHON[text] if text in _PYTHON else read_json(text, "value")
    except BadInput:
        return text
    return text if "string" in types and not (value is None and "null" in types) else value


def force(name: str | None) -> str:
    return "\n<function=" + (f"{name}>\n" if name else "")


FAMILY = Family("Qwen XML", "<tool_call>", "</tool_call>", parse, force)
