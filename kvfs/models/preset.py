"""What the user has said of one model."""

from dataclasses import dataclass, field
from typing import Any

from kvfs.engine.settings import Settings


@dataclass(frozen=True)
class Preset:
    name: str
    settings: Settings
    chat_template_file: str | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    sampling: dict[str, Any] = field(default_factory=dict)  # defaults for keys of options.json
