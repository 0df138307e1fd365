"""Requests to Anthropic's Messages API."""

from collections.abc import Iterator
from functools import cached_property
from itertools import groupby
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from kvfs.chat.messages import SOME_MESSAGES, Function, ToolCall, definition
from kvfs.conversations.chats import Chat
from kvfs.errors import BadInput
from kvfs.http.content import MEDIA, OR_TEXT, Said, assistant, left_out, said, text_part
from kvfs.http.dialects.messages_out import MessageWriter
from kvfs.http.requests import ChatBody, Format, Wire, function, needs
from kvfs.http.writing import Json
from kvfs.inputs import Many
from kvfs.models.replying import ToolUse
from kvfs.runner.answer import Answer

# Types of tools that the provider's own servers would run begin with these.
_SERVERS = "web_search", "web_fetch", "code_execution", "tool_search", "advisor", "mcp_toolset"
_NEEDED: dict[str, list[str]] = {
    "text": ["text"],
    "thinking": ["thinking"],
    "redacted_thinking": [],
    "tool_use": ["id", "name", "input"],
    "tool_result": ["tool_use_id"],
    "tool_reference": ["tool_name"],
    "search_result": ["content"],
} | {kind: [] for kind in MEDIA}


class _Source(Wire):
    type: str
    data: str = ""
    content: "_Blocks" = []


class _Block(Wire):
    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Any = None
    tool_use_id: str = ""
    tool_name: str = ""
    content: "_Blocks" = []
    is_error: bool = False
    source: _Source | str = ""
    title: str = ""
    context: str = ""

    @model_validator(mode="before")
    @classmethod
    def _servers_work(cls, fields: Any) -> Any:
        """A conversation may have begun on the provider's own servers."""
        kind = str(fields.get("type")) if isinstance(fields, dict) else ""
        if kind.endswith(("_tool_use", "_tool_result")):
            return {"type": "text", "text": left_out(f"a {kind} block")}
        return fields

    @model_validator(mode="after")
    def _complete(self) -> Self:
        return needs(self, _NEEDED)


_Blocks = Annotated[Many[_Block], OR_TEXT]


class _Message(Wire):
    role: Literal["system", "user", "assistant"]
    content: _Blocks


class _Tool(Wire):
    type: str = "custom"
    name: str = ""
    description: str | None = None
    input_schema: Json | None = None
    input_examples: Many[Json] = []
    defer_loading: bool = False

    @model_validator(mode="after")
    def _complete(self) -> Self:
        return self if self.is_servers else needs(self, {"custom": ["name", "input_schema"]})

    @property
    def is_servers(self) -> bool:
        return self.type.startswith(_SERVERS)

    def as_function(self) -> Json:
        examples = {"examples": self.input_examples} if self.input_examples else {}
        return function(self.name, self.description, (self.input_schema or {}) | examples)


class _Choice(Wire):
    type: str = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _complete(self) -> Self:
        return needs(self, {"auto": [], "any": [], "none": [], "tool": ["name"]})

    def use(self) -> ToolUse:
        if self.type == "tool":
            return ToolUse.only(self.name)
        mode = "required" if self.type == "any" else self.type
        return ToolUse.of(mode, not self.disable_parallel_tool_use)


class _Thinking(Wire):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(default=None, ge=1)


class _Output(Wire):
    effort: str | None = None
    format: Format | None = None


class CountRequest(ChatBody):
    messages: Annotated[Many[_Message], SOME_MESSAGES]
    system: _Blocks = []
    tools: Many[_Tool] = []
    tool_choice: _Choice = _Choice()
    thinking: _Thinking | None = None
    output_config: _Output = _Output()
    output_format: Format = Format()

    @cached_property
    def chat(self) -> Chat:
        if self.options.wants_odds:
            raise BadInput("request: logprobs: this protocol has no place for them", "logprobs")
        tools = _Tools(self.tools)
        messages = [*_turns(_Message(role="system", content=self.system), tools)]
        messages += (turn for message in _joined(self.messages) for turn in _turns(message, tools))
        thinking = self.thinking
        return self._chat(
            messages,
            tools.offered(),
            self.tool_choice.use(),
            self.output_config.effort,
            thinks=thinking.type != "disabled" if thinking else None,
            most_reasoning=thinking.budget_tokens if thinking else None,
        )

    def writer(self, answer: Answer, model: str) -> MessageWriter:
        return MessageWriter(answer, model)

    def _format(self) -> Format:
        return self.output_config.format or self.output_format


class MessageRequest(CountRequest):
    @model_validator(mode="before")
    @classmethod
    def _limited(cls, fields: Json) -> Json:
        if fields.get("max_tokens") is None:
            raise BadInput("request: max_tokens: Field required", "max_tokens")
        return fields


class _Tools:
    """A deferred one is offered once a result refers to it."""

    def __init__(self, given: list[_Tool]) -> None:
        self._all = {tool.name: tool.as_function() for tool in given if not tool.is_servers}
        # Where the provider's own search would find them, the model has to see them all.
        searchable = any(tool.type.startswith("tool_search") for tool in given)
        self._deferred = {t.name for t in given if t.defer_loading and not searchable}
        self._found: set[str] = set()

    def find(self, name: str) -> str:
        self._found.add(name)
        if name in self._deferred and name in self._all:
            return f"You can now call this tool:\n{definition(self._all[name])}"
        return f"The tool {name}"

    def offered(self) -> list[Json]:
        return [
            tool | {"defer_loading": True} if name in self._deferred else tool
            for name, tool in self._all.items()
            if name in self._found or name not in self._deferred
        ]


def _joined(messages: list[_Message]) -> Iterator[_Message]:
    """Several of the assistant's in a row are one turn."""
    for role, row in groupby(messages, lambda message: message.role):
        if role == "assistant":
            blocks: list[_Block] = []
            for message in row:
                apart = any(b.text for b in blocks) and any(b.text for b in message.content)
                blocks += [_Block(type="text", text="\n\n")] * apart + message.content
            yield _Message.model_construct(role=role, content=blocks)
        else:
            yield from row


def _turns(message: _Message, tools: _Tools) -> Iterator[Said]:
    def of(kind: str) -> list[_Block]:
        return [block for block in message.content if block.type == kind]

    parts = [*_parts(message.content, tools)]
    if message.role == "assistant":
        calls = [
            ToolCall(id=block.id, function=Function(name=block.name, arguments=block.input))
            for block in of("tool_use")
        ]
        yield assistant(parts, [block.thinking for block in of("thinking")], calls)
        return
    if of("tool_use"):
        raise BadInput("request: messages: only the assistant's can hold a tool_use", "messages")
    for block in of("tool_result"):
        content = [text_part("Error:")] * block.is_error + [*_parts(block.content, tools)]
        yield said("tool", content, tool_call_id=block.tool_use_id)
    if any(part.get("text") != "" for part in parts) or (
        message.role == "user" and not of("tool_result")
    ):
        yield said(message.role, parts)


def _parts(blocks: list[_Block], tools: _Tools) -> Iterator[Json]:
    for block in blocks:
        source = block.source
        yield from map(text_part, filter(None, (block.title, block.context)))
        if block.type == "text":
            yield text_part(block.text)
        elif block.type == "tool_reference":
            yield text_part(tools.find(block.tool_name))
        elif block.type == "search_result":
            yield text_part(str(source))
            yield from _parts(block.content, tools)
        elif isinstance(source, _Source) and source.type in ("text", "content"):
            yield from [text_part(source.data)] if source.data else _parts(source.content, tools)
        elif block.type in MEDIA:
            yield {"type": block.type}
