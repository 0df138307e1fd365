"""The changes to messages that a template may need. Each keeps all of their text. Pure."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any

from kvfs.chat.format import Brackets, Calls
from kvfs.chat.samples import Fields, Messages, result, turn
from kvfs.chat.schemas import part
from kvfs.chat.spelling import ID, INDEX, NAME
from kvfs.errors import BadInput

Mend = Callable[[Messages], Messages]

_SHORT_ID = re.compile("[A-Za-z0-9]{9}")

# Turns


def _joined(messages: Sequence[Fields], role: str) -> Fields:
    contents = filter(None, (message["content"] for message in messages))
    return messages[-1] | {"role": role, "content": "\n\n".join(contents)}


def one_in_a_row(messages: Messages) -> Messages:
    def kind(message: Fields) -> object:
        plain = message["role"] in ("user", "assistant") and "tool_calls" not in message
        return message["role"] if plain else id(message)

    rows = (list(row) for _, row in groupby(messages, kind))
    return [_joined(row, row[0]["role"]) if len(row) > 1 else row[0] for row in rows]


def _opening(messages: Messages) -> int:
    return next(
        (n for n, message in enumerate(messages) if message["role"] != "system"), len(messages)
    )


def system_to_user(messages: Messages) -> Messages:
    count = _opening(messages)
    if count and messages[count:] and messages[count]["role"] == "user":
        count += 1
    return [_joined(messages[:count], "user"), *messages[count:]] if count else messages


def one_system(messages: Messages) -> Messages:
    count = _opening(messages)
    return [_joined(messages[:count], "system"), *messages[count:]] if count > 1 else messages


def later_system_to_user(messages: Messages) -> Messages:
    count = _opening(messages)
    later = (m | {"role": "user"} if m["role"] == "system" else m for m in messages[count:])
    return [*messages[:count], *later]


def user_first(messages: Messages) -> Messages:
    count = _opening(messages)
    if messages[count:] and messages[count]["role"] == "user":
        return messages
    return [*messages[:count], turn("user", ""), *messages[count:]]


def empty_reasoning(messages: Messages) -> Messages:
    return [{"reasoning_content": ""} | m if m["role"] == "assistant" else m for m in messages]


# Calls


def _each_call(change: Callable[[Fields, int], Fields]) -> Mend:
    """A call's results follow any change of its id."""

    def mend(messages: Messages) -> Messages:
        mended, ids = [], dict[Any, Any]()
        for message in messages:
            if given := message.get("tool_calls"):
                message = message | {"tool_calls": [change(c, n) for n, c in enumerate(given)]}
                ids = {
                    a.get("id"): b.get("id")
                    for a, b in zip(given, message["tool_calls"], strict=True)
                }
            elif message["role"] == "tool" and (new := ids.get(message.get("tool_call_id"))):
                message = message | {"tool_call_id": new}
            mended.append(message)
        return mended

    return mend


def each_arguments(change: Callable[[Fields], Any]) -> Mend:
    def changed(one: Fields, number: int) -> Fields:
        given = (function := one["function"])["arguments"]
        return (
            one | {"function": function | {"arguments": change(given)}}
            if isinstance(given, dict)
            else one
        )

    return _each_call(changed)


def _short_id(one: Fields, number: int) -> Fields:
    given = one.get("id") or str(number)
    if not _SHORT_ID.fullmatch(given):
        given = hashlib.sha256(given.encode()).hexdigest()[:9]
    return one | {"id": given}


short_ids = _each_call(_short_id)
named_ids = _each_call(lambda one, n: one | {"id": f"functions.{one['function']['name']}:{n}"})
string_arguments = each_arguments(lambda given: json.dumps(given, ensure_ascii=False))


def null_content(messages: Messages) -> Messages:
    return [m | {"content": m["content"] or None} if "tool_calls" in m else m for m in messages]


def named_results(messages: Messages) -> Messages:
    names = {c.get("id"): c["function"]["name"] for m in messages for c in m.get("tool_calls", ())}
    return [
        {"name": names[m["tool_call_id"]]} | m if m.get("tool_call_id", 0) in names else m
        for m in messages
    ]


def without_calls(messages: Messages) -> Messages:
    return [m for m in messages if m["role"] != "tool" and "tool_calls" not in m]


def _with_results(messages: Messages) -> Iterator[tuple[Fields, Messages]]:
    starts = [n for n, message in enumerate(messages) if not n or message["role"] != "tool"]
    for start, end in zip(starts, [*starts[1:], len(messages)], strict=True):
        yield messages[start], messages[start + 1 : end]


def one_call_a_turn(messages: Messages) -> Messages:
    mended = []
    for message, results in _with_results(messages):
        *others, last = message.get("tool_calls") or [None]
        for one in others:
            own = [r for r in results if r.get("tool_call_id") == one.get("id")][:1]
            mended += [message | {"tool_calls": [one]}, *own]
            results = [r for r in results if not (own and r is own[0])]
            message = message | {"content": "", "reasoning_content": ""}
        mended += [message | {"tool_calls": [last]} if others else message, *results]
    return mended


def results_in_order(messages: Messages) -> Messages:
    """Where a template shows no ids, only its place tells which call a result is for."""
    mended = []
    for message, results in _with_results(messages) if messages else ():
        ids = [one.get("id") for one in message.get("tool_calls", ())]
        if all(one.get("tool_call_id") in ids for one in results):
            results = sorted(results, key=lambda one: ids.index(one.get("tool_call_id")))
        mended += [message, *results]
    return mended


def answered(messages: Messages) -> Messages:
    """The last turn's results may be yet to come."""
    mended, turns = [], [*_with_results(messages)]
    for number, (message, results) in enumerate(turns, 1):
        calls = message.get("tool_calls", []) if number < len(turns) else []
        given = {one.get("tool_call_id") for one in results}
        lacking = max(len(calls) - len(results), 0)
        unanswered = [one for one in calls if one.get("id") not in given][:lacking]
        mended += [message, *results, *(result(c.get("id"), "(No result.)") for c in unanswered)]
    return mended


def stray_results_to_user(messages: Messages) -> Messages:
    mended, expected = [], False
    for message in messages:
        if message["role"] != "tool":
            expected = "tool_calls" in message
        elif not expected:
            message = turn("user", f"(A tool returned: {message['content']})")
        mended.append(message)
    return mended


def text_before_calls(messages: Messages) -> Messages:
    mended = []
    for message in messages:
        if message["content"] and "tool_calls" in message:
            mended.append(turn("assistant", message["content"]))
            message = message | {"content": ""}
        mended.append(message)
    return mended


def text_into_next(messages: Messages) -> Messages:
    mended, said = [], ""
    for message in messages:
        if said and "tool_calls" not in message:
            note = f"(With its call, the assistant said: {said})\n"
            message, said = message | {"content": note + message["content"]}, ""
        elif message["content"] and "tool_calls" in message:
            message, said = message | {"content": ""}, said + message["content"]
        mended.append(message)
    return mended


def user_into_result(messages: Messages) -> Messages:
    mended: Messages = []
    for message in messages:
        if message["role"] == "user" and mended and mended[-1]["role"] == "tool":
            note = f"\n\n(After this result, the user said: {message['content']})"
            mended[-1] = mended[-1] | {"content": mended[-1]["content"] + note}
        else:
            mended.append(message)
    return mended


def described(tool: Fields) -> Fields:
    function = tool["function"]
    parameters = {"type": "object", "properties": {}} | part(function, "parameters")
    filled = {"description": function.get("description") or "", "parameters": parameters}
    return tool | {"function": {"description": ""} | function | filled}


def schemas_as_text(tool: Fields) -> Fields:
    function = described(tool)["function"]
    properties = {
        key: {"description": json.dumps(schema, ensure_ascii=False)}
        for key, schema in part(function, "parameters", "properties").items()
    }
    parameters = function["parameters"] | {"properties": properties}
    return tool | {"function": function | {"parameters": parameters}}


def with_tools_told(messages: Messages, tools: list[Fields], calls: Calls | None) -> Messages:
    """For a template that writes calls, but leaves it to the system message to offer tools."""
    if calls is None or not (isinstance(calls.arguments, Brackets) and calls.arguments.is_json):
        raise BadInput("tools: this model's chat template has no place for them")
    example = f'{calls.opens[0]}{NAME}{calls.head}{{"PARAMETER": "VALUE"}}{calls.closes}'
    lines = [
        "You can call these tools:",
        *(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
        "A call is written like this:",
        example.replace(NAME, "TOOL").replace(ID, "ID").replace(INDEX, "0"),
    ]
    count = _opening(messages)
    return [
        _joined([*messages[:count], turn("system", "\n".join(lines))], "system"),
        *messages[count:],
    ]
