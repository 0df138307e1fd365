"""Finding a model's files, and hashing them."""

import hashlib
import json
import re
from pathlib import Path

from kvfs.errors import CannotStart, describe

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
            raise CannotStart(f"{path} is not a GGUF file: give -m a model in GGUF format")
    return files


def identity(files: list[Path]) -> str:
    """Changes whenever the files may have, so their hash can be remembered under it."""
    stats = [path.stat() for path in files]
    return json.dumps(
        [(s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats]
    )


def content_hash(files: list[Path]) -> str:
    combined = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            combined.update(hashlib.file_digest(file, "sha256").digest())
    return combined.hexdigest()[:32]
