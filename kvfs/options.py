"""How to generate: the keys of options.json, which HTTP requests are turned into as well."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, FailFast, Field, model_validator

from kvfs.inputs import Many, without_nulls

Penalty = Annotated[float, Field(ge=-2, le=2)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Stops = Annotated[
    Many[Annotated[str, Field(min_length=1, max_length=1024)]],
    Field(max_length=64),
    BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
]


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
    draft: bool = True
    chat_template_kwargs: dict[str, Any] = {}

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return without_nulls(fields)

    @model_validator(mode="after")
    def _one_constraint(self) -> Self:
        if self.grammar is not None and self.json_schema is not None:
            raise ValueError("give grammar or json_schema, not both")
        return self

    def over(self, defaults: Mapping[str, Any]) -> Self:
        """With checked values for the keys that were not given."""
        unset = {key: value for key, value in defaults.items() if key not in self.model_fields_set}
        return self.model_copy(update=unset)

    @property
    def constrained(self) -> bool:
        return self.grammar is not None or self.json_schema is not None
