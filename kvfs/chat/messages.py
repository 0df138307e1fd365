"""OpenAI-style messages, checked and put in the form that templates expect."""

from typing import Any, Literal

from pydantic import BaseModel, field_validator, model_validator

from kvfs.errors import BadInput
from kvfs.inputs import Many, check, read_json, without_nulls

# Where other APIs keep what a message says. Any other unknown key is taken for a client's own.
_FOREIGN_CONTENT = ("parts", "text", "images", "audio", "function_call")
# Keys of a saved request that change no answer.
_INERT = ("model", "stream")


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
    tool_calls: Many[ToolCall] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _nothing_unread(cls, fields: Any) -> Any:
        for key in _FOREIGN_CONTENT if isinstance(fields, dict) else ():
            if fields.get(key):
                raise ValueError(f"kvfs does not read {key}: give the text as content")
        return fields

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

    messages: Many[Message]
    tools: Many[dict[str, Any]] | None = None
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


def read_conversation(text: str, what: str) -> Conversation:
    """A file of messages. Unlike a request it has no other use, so nothing in it is passed over."""
    value = read_json(text, what)
    fields = {"messages": value} if isinstance(value, list) else value
    conversation = check(Conversation, fields, what)
    for key in without_nulls(fields):
        if key not in (*Conversation.model_fields, *_INERT):
            raise BadInput(
                f"{what}: {key}: unknown key (text belongs in a message, and settings in "
                "options.json)"
            )
    for number, message in enumerate(conversation.messages):
        if not (message.tool_calls or "content" in message.model_fields_set):
            raise BadInput(f"{what}: messages.{number}: give the text as content")
    return conversation


def _parsed(arguments: dict[str, Any] | str) -> Any:
    """Arguments as an object with its keys in the model's order, so that they render alike."""
    if isinstance(arguments, dict):
        return arguments
    try:
        return read_json(arguments or "{}", "arguments")
    except BadInput:
        return arguments
