"""The tools of OpenAI's Responses API as plain functions, which is all that templates know."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

from pydantic import model_validator

from kvfs.http.requests import Wire, function, needs
from kvfs.http.writing import Json
from kvfs.inputs import Many

INPUT = "input"  # the one parameter of a custom tool
# Types of tools that the provider's own servers would run begin with these.
_SERVERS = (
    *("web_search", "file_search", "code_interpreter", "image_generation", "mcp", "tool_search"),
    *("clock", "programmatic_tool_calling"),
)


class _Grammar(Wire):
    syntax: str = ""
    definition: str = ""


class Tool(Wire):
    type: str
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    format: _Grammar = _Grammar()
    tools: Many["Tool"] = []

    @model_validator(mode="after")
    def _complete(self) -> Self:
        needed = {"function": ["name"], "custom": ["name"], "namespace": ["name", "tools"]}
        return self if self.type.startswith(_SERVERS) else needs(self, needed)


class Offered(NamedTuple):
    namespace: str | None
    tool: Tool
    about: str | None  # the namespace, if this is its first tool

    def as_function(self) -> Json:
        tool, parameters = self.tool, self.tool.parameters
        if tool.type == "custom":
            text, syntax, grammar = {"type": "string"}, tool.format.syntax, tool.format.definition
            if syntax == "regex":
                text["pattern"] = f"^(?:{grammar})$"
            elif grammar:
                text["description"] = f"Text that follows this {syntax} grammar:\n{grammar}"
            parameters = {"type": "object", "properties": {INPUT: text}, "required": [INPUT]}
        description = "\n\n".join(filter(None, (self.about, tool.description))) or None
        return function(full_name(self.namespace, tool.name), description, parameters)


def full_name(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def offered(tools: Sequence[Tool]) -> dict[str, Offered]:
    """By the names that the model knows."""
    return {full_name(one.namespace, one.tool.name): one for one in _flattened(tools)}


def _flattened(
    tools: Sequence[Tool], namespace: str | None = None, about: str | None = None
) -> Iterator[Offered]:
    for tool in tools:
        if tool.type == "namespace":
            yield from _flattened(tool.tools, tool.name, tool.description)
        elif tool.type in ("function", "custom"):
            yield Offered(namespace, tool, about)
            about = None
