"""What a JSON schema says of a value's type. A schema may be anything, and nothing here raises."""

from collections.abc import Iterator
from typing import Any

Schema = dict[str, Any]

_MOST_BRANCHES = 256
_TYPES = {
    str: "string", bool: "boolean", int: "integer", float: "number", list: "array",
    dict: "object", type(None): "null",
}  # fmt: skip


def type_of(value: Any) -> str:
    return _TYPES[type(value)]


def part(schema: Any, *path: str) -> Schema:
    for step in path:
        schema = schema.get(step) if isinstance(schema, dict) else None
    return schema if isinstance(schema, dict) else {}


def branches(schema: Any, root: Schema) -> list[Schema]:
    """Its alternatives, each with one `type` or with none for any. An enum gives a `const` each."""
    found, waiting = list[Schema](), [part(schema)]
    for _ in range(_MOST_BRANCHES):
        if not waiting:
            return found
        one = waiting.pop(0)
        if simpler := [*_alternatives(one, root)]:
            waiting[:0] = simpler
        elif isinstance(values := [one["const"]] if "const" in one else one.get("enum"), list):
            found += [{"type": type_of(value), "const": value} for value in values]
        else:
            found.append(one if isinstance(one.get("type"), str) else one | {"type": None})
    return [{"type": None}]  # it goes round in circles


def _alternatives(schema: Schema, root: Schema) -> Iterator[Schema]:
    def without(key: str) -> Schema:
        return {name: value for name, value in schema.items() if name != key}

    if isinstance(reference := schema.get("$ref"), str):
        steps = (step.replace("~1", "/").replace("~0", "~") for step in reference.split("/")[1:])
        yield part(root, *steps) | without("$ref")
    elif isinstance(parts := schema.get("allOf"), list):
        yield {key: value for one in parts for key, value in part(one).items()} | without("allOf")
    elif key := next((k for k in ("anyOf", "oneOf") if isinstance(schema.get(k), list)), None):
        yield from (without(key) | part(one) for one in schema[key])
    elif isinstance(kinds := schema.get("type"), list) and "enum" not in schema:
        yield from (schema | {"type": str(kind)} for kind in kinds)
