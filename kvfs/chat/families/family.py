"""What a family of tool-call formats has to provide."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from kvfs.chat.messages import Function

Schemas = Mapping[str, Any]  # each tool's JSON schema of parameters, by name


class Family(NamedTuple):
    name: str
    opens: str
    closes: str
    # Reads what stands between the two markers. Returns None if it is no call, and never raises.
    parse: Callable[[str, Schemas], Function | None]
    # The text after `opens` that commits the model to a call of the named tool, or of any.
    force: Callable[[str | None], str]
