"""Finding a model's files, and hashing them."""

import hashlib
import json
import re
from collections.abc import MutableMapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from kvfs.errors import CannotStart, Failed, describe

_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


def split_names(name: str) -> list[str]:
    """Every part of a split model, given any one of them."""
    if not (match := _SPLIT.fullmatch(name)):
        return [name]
    stem, count = match.groups()
    return [f"{stem}-{part + 1:05d}-of-{count}.gguf" for part in range(int(count))] or [name]


def model_files(model: str) -> list[Path]:
    files = [Path(name) for name in split_names(model)]
    for path in files:
        try:
            with path.open("rb") as file:
                magic = file.read(4)
        except OSError as error:
            raise CannotStart(
                f"cannot read the model {path} ({describe(error)}): "
                "give -m a GGUF file or hf:OWNER/REPO/FILE"
            ) from None
        if magic != b"GGUF":
            raise CannotStart(f"{path} is not a GGUF file: use a model in that format")
    return files


class Weights:
    """A model's files, and their hash once it is known. From then on they must keep it."""

    def __init__(self, model: str, memo: MutableMapping[str, Any]) -> None:
        self.files = [Path(name) for name in split_names(model)]
        self.hash: str | None = None
        self._memo = memo

    def verify(self) -> None:
        """Raises if the files now hold other weights. It is slow only if they were touched."""
        with suppress(OSError):
            if self.hash is None or self.present_hash() == self.hash:
                return
        raise Failed(f"{self.files[0]} has changed since it was mounted: mount it again")

    def present_hash(self) -> str:
        while (stamp := self.stamp()) not in self._memo:
            combined = hashlib.sha256()
            for path in self.files:
                with path.open("rb") as file:
                    combined.update(hashlib.file_digest(file, "sha256").digest())
            if self.stamp() == stamp:
                self._memo[stamp] = combined.hexdigest()[:32]
        return str(self._memo[stamp])

    def stamp(self) -> str:
        """Changes whenever the files may have, so what they hold can be remembered under it."""
        stats = [path.stat() for path in self.files]
        return json.dumps(
            [(s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats]
        )
