"""Whether what a client sends means the same as what the model has read, or written. Pure."""

import json
from collections.abc import Sequence
from typing import Any

from kvfs.chat.messages import Function, Message
from kvfs.chat.schemas import Schema, part

Tool = dict[str, Any]


def tool_meaning(tool: Tool) -> str:
    """Calls are held to their schemas, strict or not."""
    fields = {key: value for key, value in tool["function"].items() if value and key != "strict"}
    return json.dumps([fields, bool(tool.get("defer_loading"))], sort_keys=True)


def tools_as_before(given: Sequence[Tool], before: Sequence[Tool]) -> list[Tool]:
    """Those that were there before come first, in the same order and form."""
    new = {tool_meaning(tool): tool for tool in given}
    return [*(tool for tool in before if new.pop(tool_meaning(tool), None)), *new.values()]


def messages_as_before(
    given: Sequence[Message], before: Sequence[Message], tools: Sequence[Tool]
) -> list[Message]:
    """With each reply as it was generated, where it has come back equal in meaning."""
    schemas = {tool["function"]["name"]: part(tool, "function", "parameters") for tool in tools}
    messages, ids = [], dict[str | None, str | None]()
    for number, message in enumerate(given):
        if message.role == "assistant":
            calls, ids = message.tool_calls or (), {}
            if number < len(before) and _is_same_reply(message, before[number], schemas):
                message = before[number]
                ids = {a.id: b.id for a, b in zip(calls, message.tool_calls or (), strict=True)}
        elif (own := ids.get(message.tool_call_id)) and own != message.tool_call_id:
            message = message.model_copy(update={"tool_call_id": own})
        messages.append(message)
    return messages


def _is_same_reply(given: Message, own: Message, schemas: dict[str, Schema]) -> bool:
    """Many clients have no place for reasoning, so its absence says nothing."""
    calls, own_calls = given.tool_calls or (), own.tool_calls or ()
    return (
        (given.role, given.name, len(calls)) == (own.role, own.name, len(own_calls))
        and given.content.strip() == own.content.strip()
        and (given.reasoning_content or "").strip() in ("", (own.reasoning_content or "").strip())
        and all(
            _is_same_call(a.function, b.function, schemas.get(a.function.name, {}))
            for a, b in zip(calls, own_calls, strict=True)
        )
    )


def _is_same_call(given: Function, own: Function, schema: Schema) -> bool:
    properties = part(schema, "properties")
    defaults = {k: one["default"] for k, one in properties.items() if "default" in part(one)}
    return given.name == own.name and _equal(defaults | given.parsed(), defaults | own.parsed())


def _equal(a: Any, b: Any) -> bool:
    """As JSON values, among which 1.0 is 1 and true is not."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_equal(a[key], b[key]) for key in a)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_equal, a, b))
    return bool(a == b) and isinstance(a, bool) == isinstance(b, bool)
