"""Users' bytes as text, JSON and checked values, with errors that name the place."""

from typing import Annotated, Any, TypeVar

import pydantic_core
from pydantic import BaseModel, Field, ValidationError

from kvfs.errors import BadInput, Unfinished

Checked = TypeVar("Checked", bound=BaseModel)
Item = TypeVar("Item")
# Only the first error is shown, and gathering a million takes gigabytes.
Many = Annotated[list[Item], Field(fail_fast=True)]


def read_text(data: bytes, what: str) -> str:
    if (nul := data.find(0)) >= 0:  # valid UTF-8, but no text file has it
        raise BadInput(f"{what} is not UTF-8 text (byte {nul} is NUL): save it as UTF-8")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        kind = Unfinished if error.reason == "unexpected end of data" else BadInput
        raise kind(f"{what} is not UTF-8 (at byte {error.start}): save it as UTF-8") from None


def read_json(text: str, what: str) -> Any:
    """The parser keeps the order of keys, and refuses nesting deeper than 200."""
    try:
        return pydantic_core.from_json(text, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        kind = Unfinished if str(error).startswith("EOF") else BadInput
        raise kind(f"{what} is not valid JSON: {error}") from None


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    """Programs write null for a value that they leave to us."""
    return {name: value for name, value in fields.items() if value is not None}


def check(shape: type[Checked], value: Any, what: str) -> Checked:
    if not isinstance(value, dict):
        raise BadInput(f"{what} must be a JSON object")
    try:
        return shape.model_validate(value)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        place = ".".join(str(step) for step in first["loc"])
        cause = "unknown key" if first["type"] == "extra_forbidden" else first["msg"]
        parts = (what, place, cause.removeprefix("Value error, "))
        raise BadInput(": ".join(filter(None, parts)), place or None) from None
