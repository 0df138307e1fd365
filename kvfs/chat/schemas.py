"""What a JSON schema says of a value's type. A schema may be anything, and nothing here raises."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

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


def objects(schema: Schema) -> list[Schema]:
    """The shapes that a tool's arguments may have."""
    return [one for one in branches(schema, schema) if one["type"] in ("object", None)] or [{}]


def member(schema: Schema, key: str | None) -> Schema:
    """That of an object's value. None stands for any key that it does not list."""
    if key is not None and key in part(schema, "properties"):
        return part(schema, "properties", key)
    others = [*part(schema, "patternProperties").values()]
    others += filter(None, [schema.get("additionalProperties")])
    return {"anyOf": others} if others else {}


def _alternatives(schema: Schema, root: Schema) -> Iterator[Schema]:
    def without(key: str) -> Schema:
        return {name: value for name, value in schema.items() if name != key}

    if isinstance(reference := schema.get("$ref"), str):
        yield _both(_referred(root, reference), without("$ref"))
    elif isinstance(parts := schema.get("allOf"), list):
        first, rest = part(next(iter(parts), None)), parts[1:]
        if simpler := [*_alternatives(first, root)]:
            yield from (schema | {"allOf": [one, *rest]} for one in simpler)
        else:
            yield _both(first, without("allOf")) | ({"allOf": rest} if rest else {})
    elif key := next((k for k in ("anyOf", "oneOf") if isinstance(schema.get(k), list)), None):
        yield from (_both(without(key), part(one)) for one in schema[key])
    elif isinstance(kinds := schema.get("type"), list) and "enum" not in schema:
        yield from (schema | {"type": str(kind)} for kind in kinds)


def _referred(root: Schema, reference: str) -> Schema:
    found: Any = root
    for step in unquote(reference).split("/")[1:]:
        found = {str(n): item for n, item in enumerate(found)} if isinstance(found, list) else found
        found = part(found).get(step.replace("~1", "/").replace("~0", "~"))
    return part(found)


def _both(a: Schema, b: Schema) -> Schema:
    """Where they disagree, `b` counts."""
    both, ours, theirs = a | b, part(a, "properties"), part(b, "properties")
    if ours and theirs:
        shared = {key: part(ours, key) | part(theirs, key) for key in ours if key in theirs}
        both["properties"] = ours | theirs | shared
    if isinstance(a.get("required"), list) and isinstance(b.get("required"), list):
        both["required"] = a["required"] + b["required"]
    return both
