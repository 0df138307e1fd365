"""Request bodies. Unknown fields are ignored, as clients expect; unsupported ones are refused."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StrictInt, field_validator, model_validator

from kvfs.chat.messages import Conversation
from kvfs.errors import BadInput
from kvfs.inputs import Many, check, read_json, read_text, without_nulls
from kvfs.models.replying import ToolUse
from kvfs.options import Options

_UNTIL_THE_CONTEXT_IS_FULL = 2**31 - 1
# Fields that would change the answer, with the values at which they do not.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "echo": (False,),
    "suffix": ("",),
    "modalities": (["text"],),
    "audio": (),
    "functions": ([],),
    "function_call": ("none",),
    "web_search_options": (),
}


class JsonSchema(BaseModel):
    json_schema: dict[str, Any] = Field(default={}, alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema = JsonSchema()


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Request(BaseModel):
    model_config = ConfigDict(extra="allow")

    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_completion_tokens: int | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")

    @classmethod
    def parse(cls, body: bytes) -> Self:
        return check(cls, read_json(read_text(body, "request"), "request"), "request")

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return without_nulls(fields)

    @model_validator(mode="after")
    def _supported(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name in _UNSUPPORTED and value not in _UNSUPPORTED[name]:
                raise ValueError(f"{name}={value!r:.40} is not supported")
        return self

    def options(self, sampling: dict[str, Any]) -> Options:
        """`sampling` holds the model's own defaults."""
        given = {n: v for n, v in (self.model_extra or {}).items() if n in Options.model_fields}
        if self.max_completion_tokens is not None:
            given["max_tokens"] = self.max_completion_tokens
        if self.response_format.type != "text":
            given["json_schema"] = self.response_format.json_schema.json_schema or {
                "type": "object"
            }
        defaults = {"temperature": 1, "max_tokens": _UNTIL_THE_CONTEXT_IS_FULL}
        return check(Options, given, "request").over(defaults | sampling)


class ChosenFunction(BaseModel):
    name: str


class ChosenTool(BaseModel):
    function: ChosenFunction


class ChatRequest(Request, Conversation):
    tool_choice: Literal["auto", "none", "required"] | ChosenTool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None

    def conversation(self) -> Conversation:
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        return Conversation.model_construct(
            messages=self.messages,
            tools=self.tools,
            chat_template_kwargs=(effort | (self.chat_template_kwargs or {})) or None,
        )

    def tool_use(self) -> ToolUse:
        choice = self.tool_choice
        name = choice.function.name if isinstance(choice, ChosenTool) else None
        required = choice not in ("auto", "none")
        if required and not self.tools:
            raise BadInput("tool_choice asks for a call, but there are no tools")
        return ToolUse(choice != "none", required, name, self.parallel_tool_calls and not name)


class CompletionRequest(Request):
    prompt: str | Many[Annotated[StrictInt, Field(ge=0, lt=2**31)]]

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_prompt(cls, prompt: Any) -> Any:
        if not (isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)):
            return prompt
        if len(prompt) > 1:
            raise ValueError("several prompts in one request are not supported")
        return prompt[0]
