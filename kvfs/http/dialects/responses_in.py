"""Requests to OpenAI's Responses API."""

import secrets
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, model_validator

from kvfs.chat.messages import Function, ToolCall
from kvfs.conversations.chats import Chat
from kvfs.errors import BadInput
from kvfs.http.content import MEDIA, OR_TEXT, Said, assistant, left_out, said, text_part
from kvfs.http.dialects.responses_out import ResponseWriter
from kvfs.http.dialects.responses_tools import INPUT, Offered, Tool, full_name, offered
from kvfs.http.requests import ChatBody, Format, Wire, needs
from kvfs.http.writing import Json
from kvfs.inputs import Many
from kvfs.models.replying import ToolUse
from kvfs.runner.answer import Answer

_TEXTS = "text", "input_text", "output_text", "summary_text", "reasoning_text"
_PARTS: dict[str, list[str]] = (
    {kind: ["text"] for kind in _TEXTS} | {"refusal": ["refusal"]} | {k: [] for k in MEDIA}
)
# A conversation may have begun on the provider's own servers.
_SERVERS_WORK = [
    f"{tool}_call" for tool in ("web_search", "file_search", "code_interpreter", "mcp")
]
_SERVERS_WORK += ["image_generation_call", "mcp_list_tools", "compaction"]
_SERVERS_WORK += ["tool_search_call", "tool_search_output"]
_ITEMS: dict[str, list[str]] = {
    "message": ["role", "content"],
    "reasoning": [],
    "function_call": ["call_id", "name", "arguments"],
    "custom_tool_call": ["call_id", "name", "input"],
    "function_call_output": ["call_id", "output"],
    "custom_tool_call_output": ["call_id", "output"],
} | {kind: [] for kind in _SERVERS_WORK}


class _Part(Wire):
    type: str
    text: str = ""
    refusal: str = ""

    @model_validator(mode="after")
    def _complete(self) -> Self:
        return needs(self, _PARTS)


_Parts = Annotated[Many[_Part], OR_TEXT]


class _Item(Wire):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] = "assistant"
    content: _Parts = []
    summary: _Parts = []
    call_id: str = ""
    namespace: str | None = None
    name: str = ""
    arguments: Any = None
    input: str = ""
    output: _Parts = []

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.type == "item_reference":
            raise ValueError("give the item itself, as a client does when store is false")
        return needs(self, _ITEMS)

    @property
    def is_assistants(self) -> bool:
        return self.role == "assistant" and not self.type.endswith("_call_output")


class _Choice(Wire):
    type: Literal["function", "custom", "allowed_tools"]
    namespace: str | None = None
    name: str = ""
    mode: Literal["auto", "required"] = "auto"
    tools: Many[Tool] = []


class _Reasoning(Wire):
    effort: str | None = None


class _Text(Wire):
    format: Format = Format()


def _items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class ResponseRequest(ChatBody):
    input: Annotated[Many[_Item], BeforeValidator(_items)] = []
    instructions: str = ""
    previous_response_id: str | None = None
    store: bool = True
    tools: Many[Tool] = []
    tool_choice: Literal["auto", "none", "required"] | _Choice = "auto"
    parallel_tool_calls: bool = True
    reasoning: _Reasoning = _Reasoning()
    text: _Text = _Text()

    @model_validator(mode="before")
    @classmethod
    def _included(cls, fields: Json) -> Json:
        wanted = "message.output_text.logprobs" in str(fields.get("include"))
        return fields | {"logprobs": True} if wanted else fields

    @cached_property
    def chat(self) -> Chat:
        if not (self.input or self.previous_response_id):
            raise BadInput("request: input: give at least one item", "input")
        own = [Said(role="system", content=self.instructions)] if self.instructions else []
        tools = [one.as_function() for one in self._offered.values()]
        chat = self._chat([*own, *_turns(self.input)], tools, self._use(), self.reasoning.effort)
        reply_id = self._id if self.store else None
        return replace(
            chat, reply_id=reply_id, follows=self.previous_response_id, own_messages=len(own)
        )

    def writer(self, answer: Answer, model: str) -> ResponseWriter:
        echoed = {"previous_response_id", "store", "parallel_tool_calls", "tool_choice", "tools"}
        head = {"id": self._id} | self.model_dump(include=echoed, exclude_defaults=True)
        return ResponseWriter(answer, model, head, self._offered)

    @cached_property
    def _id(self) -> str:
        return f"resp_{secrets.token_hex(12)}"

    @cached_property
    def _offered(self) -> dict[str, Offered]:
        return offered(self.tools)

    def _format(self) -> Format:
        return self.text.format

    def _use(self) -> ToolUse:
        choice, several = self.tool_choice, self.parallel_tool_calls
        if isinstance(choice, str):
            return ToolUse.of(choice, several)
        if choice.type == "allowed_tools":
            return ToolUse.of(choice.mode, several, [*offered(choice.tools)])
        return ToolUse.only(full_name(choice.namespace, choice.name))


def _turns(items: list[_Item]) -> Iterator[Said]:
    """One reply is several items."""
    for is_assistants, row in groupby(items, lambda item: item.is_assistants):
        if is_assistants:
            yield _reply([*row])
            continue
        for item in row:
            if item.type == "message":
                yield said(item.role, _parts(item.content))
            else:
                yield said("tool", _parts(item.output), tool_call_id=item.call_id)


def _reply(items: list[_Item]) -> Said:
    parts, thoughts, calls = list[Json](), list[str](), list[ToolCall]()
    for earlier, item in zip([None, *items], items, strict=False):
        if item.type == "message":
            parts += [text_part("\n\n")] if earlier and earlier.type == "message" else []
            parts += _parts(item.content)
        elif item.type == "reasoning":
            thoughts.append("\n\n".join(part.text for part in item.content or item.summary))
        elif item.type in _SERVERS_WORK:
            parts.append(text_part(left_out(f"a {item.type} item")))
        else:
            arguments = item.arguments if item.type == "function_call" else {INPUT: item.input}
            called = Function(name=full_name(item.namespace, item.name), arguments=arguments)
            calls.append(ToolCall(id=item.call_id, function=called))
    return assistant(parts, thoughts, calls)


def _parts(parts: list[_Part]) -> list[Json]:
    return [{"type": p.type} if p.type in MEDIA else text_part(p.text or p.refusal) for p in parts]
