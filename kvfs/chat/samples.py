"""Made-up messages to show a template, in words that none would write itself."""

from typing import Any, Protocol

Fields = dict[str, Any]
Messages = list[Fields]

ASKED, SAID, THOUGHT, RESULT = "zqasked", "zqsaid", "zqthought", "zqresult"
NAME_A, NAME_B, ID_A, ID_B = "zqtoola", "zqtoolb", "zqidaaaaa", "zqidbbbbb"
KEY_A, KEY_B, VALUE_A, VALUE_B = "zqkeya", "zqkeyb", "zqvaluea", "zqvalueb"

SCHEMA = {
    "type": "object",
    "properties": {key: {"type": "string", "description": "Text"} for key in (KEY_A, KEY_B)},
    "required": [],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Acts", "parameters": SCHEMA}}
    for name in (NAME_A, NAME_B)
]


class Render(Protocol):
    def __call__(
        self, messages: Messages, tools: list[Fields] | None, **variables: Any
    ) -> str | None:
        """None if the template refuses."""


def turn(role: str, content: str, **more: Any) -> Fields:
    return {"role": role, "content": content, **more}


def call(name: str, identifier: str, **arguments: Any) -> Fields:
    function = {"name": name, "arguments": arguments or {KEY_A: VALUE_A}}
    return {"id": identifier, "type": "function", "function": function}


def called(calls: list[Fields], content: str = "", **more: Any) -> Fields:
    return turn("assistant", content, tool_calls=calls, **more)


def result(identifier: str, content: str = RESULT) -> Fields:
    return turn("tool", content, tool_call_id=identifier)
