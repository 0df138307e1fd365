"""Hermes JSON: an object with the keys `name` and `arguments`."""

import json

from kvfs.chat.families.family import Family, Schemas
from kvfs.chat.messages import Function
from kvfs.errors import BadInput
from kvfs.inputs import check, read_json


def parse(body: str, schemas: Schemas) -> Function | None:
    try:
        return check(Function, read_json(body, "call"), "call")
    except BadInput:
        return None


def force(name: str | None) -> str:
    return '\n{"name":' + (f' {json.dumps(name)}, "arguments":' if name else "")


FAMILY = Family("Hermes JSON", "<tool_call>", "</tool_call>", parse, force)
