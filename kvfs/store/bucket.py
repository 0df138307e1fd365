"""Blobs in object storage. Calls block, and may take any time.

An object's path is FINGERPRINT/PARENT/END.KEY.KIND. Listing one parent therefore shows
which short chunks and checkpoints exist, which a reader could not guess.
"""

import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import urlsplit

import obstore

from kvfs.errors import CannotStart
from kvfs.sizes import MIB
from kvfs.store.keys import CHUNK_TOKENS, Chain, Fingerprint, Key, Kind, Label, chunk_start

_NAME = re.compile(r"([0-9]{1,9})\.([0-9a-f]+)\.(kv|ckpt)")
_PAGE = 1000
# Client options are left alone: giving any hides those in the environment, like AWS_ALLOW_HTTP.
_NETWORK: dict[str, Any] = {"retry_config": {"max_retries": 1}}


class Bucket:
    def __init__(self, url: str) -> None:
        try:
            if urlsplit(url).password or urlsplit(url).query:
                raise CannotStart("--remote must hold no credentials: put them in the environment")
            self._local = obstore.parse_scheme(url) == "local"
        except (ValueError, obstore.exceptions.BaseError):
            raise CannotStart(
                "--remote is not a store's URL: write it like s3://BUCKET/PATH or file:///PATH"
            ) from None
        for cloud in "AWS", "GOOGLE", "AZURE":
            # The library's 30 s would cover a whole upload. Fetches have limits of their own.
            os.environ.setdefault(f"{cloud}_TIMEOUT", "10min")
        self._url = url

    def offers(self, chain: Chain, start: int, final: int | None) -> dict[Label, int]:
        """The blobs after `start` tokens that lie on a chain, with their sizes.

        Where more have that parent than one page lists, the two that matter are asked for by name.
        """
        model = chain.fingerprint
        pages = self._store.list(_family(model, chain.parent(start)), chunk_size=_PAGE)
        page: list[Any] = next(iter(pages), [])
        found = {}
        for item in page:
            name = _NAME.fullmatch(item["path"].rpartition("/")[2])
            if name and start in (chunk_start(end := int(name[1])), chunk_start(end - 1)):
                label = chain.label(Kind(name[3]), start, end)
                if label.key.hex() == name[2]:
                    found[label] = item["size"]
        if len(page) >= _PAGE:
            wanted = chain.chunks[start // CHUNK_TOKENS :][:1]
            wanted += [chain.checkpoint(final)] if final and chunk_start(final) == start else []
            for label in wanted:
                with suppress(FileNotFoundError):
                    found[label] = self._store.head(_object(model, label))["size"]
        return {at: size for at, size in found.items() if self._may_read(_object(model, at))}

    def download(self, model: Fingerprint, label: Label) -> Iterator[Any]:
        """The blob in pieces."""
        yield from self._store.get(_object(model, label)).stream(MIB)

    def has(self, model: Fingerprint, label: Label, readers: int) -> bool:
        """`readers` are the read bits for group and others, which only a directory keeps."""
        name = _object(model, label)
        try:
            if file := self._file(name):
                return not readers & ~file.stat().st_mode
            self._store.head(name)
        except (FileNotFoundError, obstore.exceptions.PermissionDeniedError):
            return False  # S3 answers 403 for an absent object to whoever may not list
        return True

    def upload(self, model: Fingerprint, label: Label, path: str, readers: int) -> None:
        name = _object(model, label)
        with open(path, "rb") as blob:
            if file := self._file(name):
                _publish(blob, file, 0o600 | readers)
            else:
                self._store.put(name, blob, chunk_size=8 * MIB, max_concurrency=2)

    def _may_read(self, name: str) -> bool:
        file = self._file(name)
        return file is None or os.access(file, os.R_OK)

    def _file(self, name: str) -> Path | None:
        return Path(self._store.prefix, name) if self._local else None

    @cached_property
    def _store(self) -> Any:
        """Made at first use, since a shared directory may be absent at mount and appear later."""
        return obstore.store.from_url(self._url, **({} if self._local else _NETWORK))


def _object(fingerprint: Fingerprint, label: Label) -> str:
    return f"{_family(fingerprint, label.parent)}{label.end}.{label.key.hex()}.{label.kind}"


def _family(fingerprint: Fingerprint, parent: Key) -> str:
    return f"{fingerprint.key.hex()}/{parent.hex()}/"


def _publish(blob: BinaryIO, file: Path, mode: int) -> None:
    """obstore would let everybody read it."""
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f".{secrets.token_hex(8)}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as copy:
            with suppress(PermissionError):  # some filesystems have no modes
                os.fchmod(copy.fileno(), mode)
            shutil.copyfileobj(blob, copy, MIB)
        draft.rename(file)
    finally:
        draft.unlink(missing_ok=True)
