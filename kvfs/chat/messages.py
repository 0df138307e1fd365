"""OpenAI-style messages, checked and put in the form that templates expect."""

import json
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, field_validator, model_validator

from kvfs.errors import BadInput
from kvfs.inputs import Many, check, read_json, without_nulls

# Where other APIs keep what a message says. Any other unknown key is taken for a client's own.
_FOREIGN_CONTENT = ("parts", "text", "images", "audio", "function_call")
_REASONING = ("reasoning_content", "reasoning", "reasoning_text", "thinking")
# Keys of a saved request that change no answer.
_INERT = ("model", "stream")


class Function(BaseModel):
    name: str
    arguments: Any = {}

    def parsed(self) -> dict[str, Any]:
        """The arguments as an object, which is all that templates take, with its keys in order."""
        given = self.arguments
        if isinstance(given, str):
            with suppress(BadInput):
                given = read_json(given.strip() or "{}", "arguments")
        if given is None or isinstance(given, dict):
            return given or {}
        return {"unreadable_arguments": self.arguments}


class ToolCall(BaseModel):
    id: str | None = None
    type: Literal["function"] = "function"
    function: Function


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Many[ToolCall] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _nothing_unread(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        for key in _FOREIGN_CONTENT:
            if fields.get(key):
                raise ValueError(f"kvfs does not read {key}: give the text as content")
        thoughts = [fields[key] for key in _REASONING if fields.get(key)]
        if isinstance(parts := fields.get("content"), list):
            thoughts += filter(None, ["\n".join(map(_text, filter(_is_thought, parts)))])
        more = {"reasoning_content": thoughts[0]} if thoughts else {}
        if fields.get("refusal") and not parts:
            more["content"] = fields["refusal"]
        return fields | more

    @field_validator("content", mode="before")
    @classmethod
    def _text_only(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return "" if content is None else content
        return "\n".join(_text(part) for part in content if not _is_thought(part))

    def for_template(self) -> dict[str, Any]:
        fields = self.model_dump(exclude_none=True)
        if self.role == "developer":
            fields["role"] = "system"
        if not self.tool_calls:
            fields.pop("tool_calls", None)
        for call, given in zip(fields.get("tool_calls", ()), self.tool_calls or (), strict=True):
            call["function"]["arguments"] = given.function.parsed()
        return fields


def _some(messages: list[Any]) -> list[Any]:
    if not messages:
        raise ValueError("give at least one message")
    return messages


def _functions_only(tools: list[dict[str, Any]] | None) -> list[dict[str, Any]] | None:
    for tool in tools or ():
        function = tool.get("function")
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise ValueError("each tool must be a function with a name")
    return tools or None


SOME_MESSAGES = AfterValidator(_some)
Tools = Annotated[Many[dict[str, Any]] | None, AfterValidator(_functions_only)]


class Conversation(BaseModel):
    """What messages.json holds."""

    messages: Annotated[Many[Message], SOME_MESSAGES]
    tools: Tools = None
    chat_template_kwargs: dict[str, Any] | None = None

    @property
    def listed_tools(self) -> list[dict[str, Any]]:
        """A deferred tool that a result defines is read there, so that the list stays as it was."""

        def is_defined(tool: dict[str, Any]) -> bool:
            text = definition(tool)
            return any(m.role == "tool" and text in m.content for m in self.messages)

        return [t for t in self.tools or () if not (t.get("defer_loading") and is_defined(t))]

    @property
    def opening(self) -> list[Message]:
        """The messages before the first reply."""
        return [*takewhile(lambda message: message.role != "assistant", self.messages)]

    def with_messages(self, messages: list[Message]) -> "Conversation":
        return self.model_copy(update={"messages": messages})

    def then(self, message: Message) -> "Conversation":
        return self.with_messages([*self.messages, message])


class _Sequel(Conversation):
    """What follows a system text, which may be nothing yet."""

    messages: Many[Message]


def read_conversation(text: str, what: str, first: Sequence[Message] = ()) -> Conversation:
    """A file of messages. Unlike a request it has no other use, so nothing in it is passed over."""
    value = read_json(text, what)
    fields = {"messages": value} if isinstance(value, list) else value
    conversation = check(_Sequel if first else Conversation, fields, what)
    for key in without_nulls(fields):
        if key not in (*Conversation.model_fields, *_INERT):
            raise BadInput(
                f"{what}: {key}: unknown key (text belongs in a message, and settings in "
                "options.json)"
            )
    for number, message in enumerate(conversation.messages):
        if not (message.tool_calls or "content" in message.model_fields_set):
            raise BadInput(f"{what}: messages.{number}: give the text as content")
    return conversation.with_messages([*first, *conversation.messages])


def definition(tool: dict[str, Any]) -> str:
    return json.dumps(tool["function"], ensure_ascii=False)


def _is_thought(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("thinking", "reasoning")


def _text(part: Any) -> str:
    kind = part.get("type") if isinstance(part, dict) else type(part).__name__
    if kind in ("text", "refusal", "thinking", "reasoning"):
        text = part.get(kind, part.get("text"))
        if isinstance(text, list) and kind != "text":
            return "".join(map(_text, text))
        if isinstance(text, str):
            return text
    raise ValueError(f"kvfs reads text only, and cannot use a part of type {kind}")
