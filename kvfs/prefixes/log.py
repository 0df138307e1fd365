"""A line for each piece of work. It quotes no text, so no error's message either."""

import json
import os
import re
import time
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any

from kvfs.files.node import Node
from kvfs.names import AUTO
from kvfs.runner.job import Job, Usage
from kvfs.sizes import MIB

MOST_BYTES = MIB
_TITLE = re.compile(rf"(?<=^{AUTO}/)[^/]*?(?=(-[0-9a-f]{{4}})?(/|$))")  # a user's words


class Log:
    def __init__(self) -> None:
        self.data = bytearray()
        self.dropped = 0  # how many bytes came before those
        self.mtime_ns = time.time_ns()

    def add(
        self,
        kind: str,
        directory: Node | None,
        name: str | None = None,
        model: str | None = None,
        job: Job | None = None,
        error: Exception | None = None,
    ) -> None:
        self.mtime_ns = time.time_ns()
        line: dict[str, Any] = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "kind": kind,
            "prefix": directory and _TITLE.sub("*", directory.path or ".", count=1),
            "name": name,
            "model": model,
            "error": error and _kind_of(error),
        }
        line |= (job.usage if job else Usage()).as_json()
        line |= {key: round(value, 3) for key, value in line.items() if isinstance(value, float)}
        if job and job.done and (refill := job.request.after):  # which has its own line
            line["computed_tokens"] -= refill.computed_tokens
            line["reused_tokens"] += refill.computed_tokens
        if line["miss"]:
            del line["miss"]["text"]
        self.data += f"{json.dumps(line)}\n".encode()
        if len(self.data) > MOST_BYTES:
            cut = self.data.index(b"\n", MOST_BYTES // 4) + 1
            del self.data[:cut]
            self.dropped += cut


def _kind_of(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno).lower()
    if status := getattr(error, "status_code", None):
        return HTTPStatus(status).phrase.lower()
    return re.sub("(?<=[a-z])(?=[A-Z])", " ", type(error).__name__).lower()
