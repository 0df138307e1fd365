"""What the protocols' request bodies share.

Unknown fields are ignored, as clients expect. Those that would change the answer are refused.
"""

import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, Self, TypeVar

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, model_validator

from kvfs.chat.messages import Conversation
from kvfs.conversations.chats import Chat
from kvfs.errors import BadInput
from kvfs.http.content import Said
from kvfs.http.writing import Json, Writer
from kvfs.inputs import check, read_json, read_text, without_nulls
from kvfs.models.replying import ToolUse, Wish
from kvfs.options import Options, Stops
from kvfs.runner.answer import Answer

# With the values at which they change nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "modalities": (["text"],),
    "audio": (),
    "functions": ([],),
    "function_call": ("none",),
    "web_search_options": (),
    "background": (False,),
    "conversation": (),
    "prompt": (),
}
_LIMITS = "max_completion_tokens", "max_output_tokens", "max_tokens"
_STOPS = "stop_sequences", "stop"
# JavaScript cuts strings in the middle of a character, and sends the half at every later turn.
_HALVES = re.compile(r"(\\\\|\\u[dD][89abAB]..\\u[dD][c-fC-F]..)|\\u[dD][89a-fA-F][0-9a-fA-F]{2}")


class Wire(BaseModel):
    """A part of a request."""

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, fields: Any) -> Any:
        return without_nulls(fields) if isinstance(fields, dict) else fields


Part = TypeVar("Part", bound=Wire)


class Format(Wire):
    type: Literal["text", "json_object", "json_schema"] = "text"
    own: Json | None = Field(default=None, alias="schema")

    @property
    def wanted(self) -> Json | None:
        return None if self.type == "text" else self.own or {"type": "object"}


class Body(Wire):
    model_config = ConfigDict(extra="allow")

    model: str = ""
    stream: bool = False
    limit: int | None = Field(default=None, ge=1, validation_alias=AliasChoices(*_LIMITS))
    stops: Stops | None = Field(default=None, validation_alias=AliasChoices(*_STOPS))

    @classmethod
    def parse(cls, data: bytes) -> Self:
        text = _HALVES.sub(lambda found: found[1] or "\ufffd", read_text(data, "request"))
        return check(cls, read_json(text, "request"), "request")

    @model_validator(mode="before")
    @classmethod
    def _other_servers_blanks(cls, fields: Json) -> Json:
        blanks: Json = {name: None for name in _LIMITS if fields.get(name) == -1}
        blanks |= {"top_k": 0} if fields.get("top_k") == -1 else {}
        for name in _STOPS:
            if isinstance(given := fields.get(name), list):
                blanks[name] = [stop for stop in given if stop != ""]
            elif given == "":
                blanks[name] = []
        return fields | blanks

    @model_validator(mode="after")
    def _supported(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name in _UNSUPPORTED and value not in _UNSUPPORTED[name]:
                raise BadInput(f"request: {name}={value!r:.40} is not supported", name)
        return self

    @cached_property
    def options(self) -> Options:
        given = {n: v for n, v in (self.model_extra or {}).items() if n in Options.model_fields}
        own = {"max_tokens": self.limit, "stop": self.stops, "json_schema": self._format().wanted}
        return check(Options, given | without_nulls(own), "request")

    @abstractmethod
    def writer(self, answer: Answer, model: str) -> Writer: ...

    @abstractmethod
    def _format(self) -> Format: ...


class ChatBody(Body):
    continue_final_message: bool = True
    add_generation_prompt: bool = False

    @classmethod
    def parse(cls, data: bytes) -> Self:
        body = super().parse(data)
        body.chat  # noqa: B018  (for a large body this is a thread, and the caller is not)
        return body

    @property
    @abstractmethod
    def chat(self) -> Chat: ...

    def _chat(
        self,
        messages: list[Said],
        tools: list[Json] | None,
        use: ToolUse,
        effort: str | None,
        *,
        thinks: bool | None = None,
        most_reasoning: int | None = None,
    ) -> Chat:
        if effort == "none":
            effort, thinks = None, False
        variables = {"reasoning_effort": effort, "enable_thinking": thinks, "thinking": thinks}
        variables = without_nulls(variables) | self.options.chat_template_kwargs
        goes_on = False
        if messages and (last := messages[-1]).role == "assistant" and not last.tool_calls:
            goes_on = self.continue_final_message and not self.add_generation_prompt
            if goes_on and messages[1:] and not (last.content or last.reasoning_content):
                messages, goes_on = messages[:-1], False
        if messages and messages[-1].unshown and not tools:
            messages[-1].refuse()
        conversation = Conversation.model_construct(
            messages=[*messages], tools=tools or None, chat_template_kwargs=variables or None
        )
        return Chat(conversation, Wish(use, goes_on, most_reasoning))


def function(name: str, description: str | None, parameters: Json | None) -> Json:
    """A tool as templates take it."""
    fields = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": without_nulls(fields)}


def needs(part: Part, by_type: Mapping[str, Sequence[str]]) -> Part:
    """Checks that a part has a known type, and the fields that go with that."""
    if (kind := vars(part)["type"]) not in by_type:
        raise ValueError(f"type: kvfs does not know {kind!r:.40}")
    if missing := [name for name in by_type[kind] if name not in part.model_fields_set]:
        raise ValueError(f"{missing[0]}: Field required")
    return part
