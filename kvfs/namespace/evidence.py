"""What a file's content proves about who wrote it. Pure."""

import re
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, StringConstraints, ValidationError

from kvfs.errors import BadInput
from kvfs.files.database import digest
from kvfs.inputs import read_json, read_text
from kvfs.names import LOG, MODEL, MODELS, STATS, STATUS, TOKENS

ANOTHER_ASK = "0"  # the context of an answer that kvfs generated, but not for the ask beside it
SAID = "1"  # that of the answer to a say, which has gone into the source
_SEAL_BYTES = 8
_STATUS = re.compile(
    rb"(ready|partial \d+/\d+|prefilling \d+/\d+ .*|(?P<error>error): .*)\n(.*: .*\n)*"
)
_TOKENS = re.compile(rb"(?:\d+\n)*+")
_CONTROL_STATUS = re.compile(rb"ready\n((quota|ctl).*\n)*")
_LOG = re.compile(rb'(?:\{"time": "[^"]+", "kind": .*\n?)*+\0*')
_CONTROL_KEYS = {
    MODEL: {"fingerprint", "chunk_bytes"},
    STATS: {"quota_bytes", "engine_steps"},
    MODELS: {"configured", "loaded", "fingerprint"},
}


def seal(*parts: bytes) -> str:
    return digest(b"\0".join(parts))[:_SEAL_BYTES].hex()


class Receipt(NamedTuple):
    """The seals of an answer, of its ask, and of the source and options that it was made with.

    In a meta.json, `ask` is empty if there is none, and `context` if kvfs did not generate the
    answer. `cut` names the limit that cut it short, if one did.
    """

    answer: str
    ask: str
    context: str
    cut: str = ""

    def is_for(self, ask: str, context: str) -> bool:
        return (self.ask, self.context) == (ask, context)

    def __str__(self) -> str:
        return "-".join(self)

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls(*text.split("-"))


class Meta(BaseModel):
    """A meta.json that kvfs wrote. It vouches for the files that it describes."""

    model_config = ConfigDict(extra="forbid", strict=True)

    tokens: int
    cached_tokens: int
    bytes: int
    exclusive_bytes: int
    model: str
    created: str | None
    modified: str | None
    used: str | None
    last: dict[str, Any] | None
    # The seals of the source and options, and each answer's receipt. kvfs 0.1.0 wrote neither.
    inputs: dict[str, str] = {}
    answers: dict[str, Annotated[str, StringConstraints(pattern=r"^\w*(-\w*){3}$")]] | None = None
    says: dict[str, str] = {}  # the seals of those that were running, or had failed


def as_meta(data: bytes) -> Meta | None:
    try:
        return Meta.model_validate_json(data)
    except ValidationError:
        return None


def describes(meta: Meta, name: str, data: bytes) -> bool:
    """Whether a file is the `status` or `tokens` that belongs with a meta.json."""
    if name == TOKENS:
        return bool(_TOKENS.fullmatch(data)) and data.count(b"\n") == meta.tokens
    status = _STATUS.fullmatch(data) if name == STATUS else None
    return status is not None and not (status["error"] and 0 < meta.tokens == meta.cached_tokens)


def is_control_report(name: str, data: bytes) -> bool:
    """Whether a file is that of another mount's /.kvfs."""
    if name == LOG:
        return bool(_LOG.fullmatch(data))
    if name not in _CONTROL_KEYS:
        return name == STATUS and bool(_CONTROL_STATUS.fullmatch(data))
    try:
        value = read_json(read_text(data, name), name)
    except BadInput:
        return False
    if name == MODELS and isinstance(value, dict):
        value = next(iter(value.values()), None)
    return isinstance(value, dict) and value.keys() >= _CONTROL_KEYS[name]
