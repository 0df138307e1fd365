"""Requests to OpenAI's chat completions, and to its plain ones."""

from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import Field, StrictInt, field_validator

from kvfs.chat.messages import SOME_MESSAGES, Tools
from kvfs.conversations.chats import Chat
from kvfs.http.content import Said
from kvfs.http.dialects.completions_out import ChatWriter, TextWriter
from kvfs.http.requests import Body, ChatBody, Format, Wire
from kvfs.inputs import Many
from kvfs.models.replying import ToolUse
from kvfs.options import NamedTool, ToolChoice
from kvfs.runner.answer import Answer


class _Format(Format):
    json_schema: Format = Format()


class _StreamOptions(Wire):
    include_usage: bool = False


class _Common(Body):
    stream_options: _StreamOptions = _StreamOptions()
    response_format: _Format = _Format()

    def _format(self) -> Format:
        given = self.response_format
        return given.model_copy(update={"own": given.json_schema.own or given.own})


class _Allowed(Wire):
    mode: Literal["auto", "required"] = "auto"
    tools: Many[NamedTool]


class _AllowedTools(Wire):
    allowed_tools: _Allowed


class ChatRequest(_Common, ChatBody):
    messages: Annotated[Many[Said], SOME_MESSAGES]
    tools: Tools = None
    tool_choice: ToolChoice | _AllowedTools = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None

    @cached_property
    def chat(self) -> Chat:
        choice, several = self.tool_choice, self.parallel_tool_calls
        if isinstance(choice, _AllowedTools):
            names = [tool.function.name for tool in choice.allowed_tools.tools]
            use = ToolUse.of(choice.allowed_tools.mode, several, names)
        else:
            use = ToolUse.chosen(choice, several)
        return self._chat(self.messages, self.tools, use, self.reasoning_effort)

    def writer(self, answer: Answer, model: str) -> ChatWriter:
        return ChatWriter(answer, model, usage_apart=self.stream_options.include_usage)


class TextRequest(_Common):
    prompt: str | Many[Annotated[StrictInt, Field(ge=0, lt=2**31)]]

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_prompt(cls, prompt: Any) -> Any:
        if not (isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)):
            return prompt
        if len(prompt) > 1:
            raise ValueError("several prompts in one request are not supported")
        return prompt[0]

    def writer(self, answer: Answer, model: str) -> TextWriter:
        return TextWriter(answer, model, usage_apart=self.stream_options.include_usage)
