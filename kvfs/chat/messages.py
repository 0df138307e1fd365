"""OpenAI-style messages, checked and put in the form that templates expect."""

from typing import Any, Literal

from pydantic import BaseModel, field_validator

from kvfs.errors import BadInput
from kvfs.inputs import read_json


class Function(BaseModel):
    name: str
    arguments: dict[str, Any] | str = {}


class ToolCall(BaseModel):
    id: str | None = None
    type: Literal["function"] = "function"
    function: Function


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _text_only(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return "" if content is None else content
        for part in content:
            kind = part.get("type") if isinstance(part, dict) else type(part).__name__
            if kind != "text" or not isinstance(part.get("text"), str):
                raise ValueError(f"kvfs reads text only, and cannot use a part of type {kind}")
        return "\n".join(part["text"] for part in content)

    def for_template(self) -> dict[str, Any]:
        fields = self.model_dump(exclude_none=True)
        if self.role == "developer":
            fields["role"] = "system"
        if not self.tool_calls:
            fields.pop("tool_calls", None)
        for call in fields.get("tool_calls", ()):
            call["function"]["arguments"] = _parsed(call["function"]["arguments"])
        return fields


class Conversation(BaseModel):
    """What messages.json holds."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    @field_validator("messages")
    @classmethod
    def _not_empty(cls, messages: list[Message]) -> list[Message]:
        if not messages:
            raise ValueError("give at least one message")
        return messages

    @field_validator("tools")
    @classmethod
    def _functions_only(cls, tools: list[dict[str, Any]] | None) -> list[dict[str, Any]] | None:
        for tool in tools or ():
            function = tool.get("function")
            if not isinstance(function, dict) or not isinstance(function.get("name"), str):
                raise ValueError("each tool must be a function with a name")
        return tools or None

    def with_messages(self, messages: list[Message]) -> "Conversation":
        return self.model_copy(update={"messages": messages})

    def then(self, message: Message) -> "Conversation":
        return self.with_messages([*self.messages, message])


def _parsed(arguments: dict[str, Any] | str) -> Any:
    """Arguments as an object with its keys in the model's order, so that they render alike."""
    if isinstance(arguments, dict):
        return arguments
    try:
        return read_json(arguments or "{}", "arguments")
    except BadInput:
        return arguments
