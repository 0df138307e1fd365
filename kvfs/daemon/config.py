"""Everything that `kvfs mount` is told."""

import json
from dataclasses import asdict, dataclass, field
from typing import Self

from kvfs.engine.settings import Settings
from kvfs.models.preset import Preset


@dataclass(frozen=True)
class Config:
    directory: str
    models: list[Preset]  # the default first
    loads_default: bool  # at mount, which fails if that cannot be done
    models_max: int
    sleep_idle_seconds: float
    cache_dir: str
    quota: int | None
    page_cache: bool
    allow_other: bool
    read_only: bool
    port: int | None
    host: str
    api_key: str | None = field(repr=False)
    cors_origins: list[str] | None
    remote: str | None
    remote_read_only: bool
    remote_auto: bool

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        fields = json.loads(text)
        models = [Preset(**m | {"settings": Settings(**m["settings"])}) for m in fields["models"]]
        return cls(**fields | {"models": models})
