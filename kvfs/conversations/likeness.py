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
) -> tuple[list[Message], int]:
    """With each reply as it was generated, as far as the two are one conversation, and how far."""
    schemas = {tool["function"]["name"]: part(tool, "function", "parameters") for tool in tools}
    messages, ids, alike = [], dict[str | None, str | None](), 0
    for number, message in enumerate(given):
        own = before[number] if alike == number < len(before) else None
        if own and _is_same(message, own, schemas):
            alike += 1
        else:
            own = None
        if message.role == "assistant":
            calls = zip(message.tool_calls or (), (own and own.tool_calls) or (), strict=False)
            message, ids = own or message, {theirs.id: ours.id for theirs, ours in calls}
        elif (ours := ids.get(message.tool_call_id)) and ours != message.tool_call_id:
            message = message.model_copy(update={"tool_call_id": ours})
        messages.append(message)
    return messages, alike


def _is_same(given: Message, own: Message, schemas: dict[str, Schema]) -> bool:
    """Many clients have no place for reasoning, so its absence says nothing."""
    calls, own_calls = given.tool_calls or (), own.tool_calls or ()
    return (
        (given.role, len(calls)) == (own.role, len(own_calls))
        and (given.name == own.name or given.role == "tool")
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
