"""Everything that `kvfs mount` is told."""

import json
from dataclasses import asdict, dataclass, field
from typing import Self

from kvfs.engine.settings import Settings


@dataclass(frozen=True)
class Config:
    directory: str
    engine: Settings
    cache_dir: str
    quota: int | None
    page_cache: bool
    allow_other: bool
    read_only: bool
    chat_template_file: str | None
    port: int | None
    host: str
    api_key: str | None = field(repr=False)
    remote: str | None
    remote_read_only: bool
    remote_auto: bool

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        fields = json.loads(text)
        return cls(**fields | {"engine": Settings(**fields["engine"])})
