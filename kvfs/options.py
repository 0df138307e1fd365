"""How to generate: the keys of options.json, which HTTP requests are turned into as well."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    FailFast,
    Field,
    StrictBool,
    field_validator,
    model_validator,
)

from kvfs.inputs import Many, without_nulls

Penalty = Annotated[float, Field(ge=-2, le=2)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Stops = Annotated[
    Many[Annotated[str, Field(min_length=1, max_length=1024)]],
    Field(max_length=64),
    BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
]


class _Name(BaseModel):
    name: str


class NamedTool(BaseModel):
    function: _Name


ToolChoice = Literal["auto", "none", "required"] | NamedTool


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    model: str | None = None
    max_tokens: int = Field(default=1024, ge=1)
    temperature: float = Field(default=0, ge=0, le=100)
    top_k: int = Field(default=0, ge=0, lt=2**31)
    top_p: Fraction = 1
    min_p: Fraction = 0
    seed: int | None = None
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    repeat_penalty: float = Field(default=1, ge=0.01, le=100)
    logit_bias: Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], FailFast()] = {}
    stop: Stops = []
    grammar: str | None = None
    json_schema: dict[str, Any] | None = None
    choices: Many[str] | None = Field(default=None, min_length=1, max_length=1024)
    format: Literal["text", "json"] = "text"
    tool_choice: ToolChoice | None = None
    logprobs: StrictBool | Annotated[int, Field(ge=0, le=20)] = False  # a number is top_logprobs
    top_logprobs: int = Field(default=0, ge=0, le=20)
    draft: bool = True
    chat_template_kwargs: dict[str, Any] = {}

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return without_nulls(fields)

    @field_validator("choices")
    @classmethod
    def _distinct(cls, choices: list[str]) -> list[str]:
        if not all(map(str.strip, choices)) or len(set(choices)) < len(choices):
            raise ValueError("none may be empty or repeated")
        return choices

    @model_validator(mode="after")
    def _one_constraint(self) -> Self:
        given = [
            key for key in ("grammar", "json_schema", "choices") if vars(self)[key] is not None
        ]
        if len(given) > 1:
            raise ValueError(f"give {given[0]} or {given[1]}, not both")
        if self.choices and self.wants_odds:
            raise ValueError("give choices, which have their probabilities, or logprobs, not both")
        return self

    def over(self, defaults: Mapping[str, Any]) -> Self:
        """With checked values for the keys that were not given."""
        unset = {key: value for key, value in defaults.items() if key not in self.model_fields_set}
        return self.model_copy(update=unset)

    @property
    def constrained(self) -> bool:
        return self.grammar is not None or self.json_schema is not None

    @property
    def wants_odds(self) -> bool:
        return self.logprobs is not False or self.top_logprobs > 0

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens to report with each, if any odds are wanted."""
        counted = 0 if isinstance(self.logprobs, bool) else self.logprobs
        return max(counted, self.top_logprobs) if self.wants_odds else None
