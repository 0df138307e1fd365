"""Blobs in object storage. Calls block, and may take any time.

An object's path is FINGERPRINT/PARENT/END.KEY.KIND. Listing one parent therefore shows
which short chunks and checkpoints exist, which a reader could not guess.
"""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

import obstore

from kvfs.errors import CannotStart
from kvfs.sizes import MIB
from kvfs.store.keys import Chain, Fingerprint, Kind, Label, chunk_start

_NAME = re.compile(r"([0-9]{1,9})\.([0-9a-f]+)\.(kv|ckpt)")
# Client options are left alone: giving any hides those in the environment, like AWS_ALLOW_HTTP.
_NETWORK: dict[str, Any] = {"retry_config": {"max_retries": 1}}


class Bucket:
    def __init__(self, url: str, fingerprint: Fingerprint) -> None:
        try:
            if urlsplit(url).password or urlsplit(url).query:
                raise CannotStart("--remote must hold no credentials: put them in the environment")
            self._local = obstore.parse_scheme(url) == "local"
        except (ValueError, obstore.exceptions.BaseError):
            raise CannotStart(
                "--remote is not a store's URL: write it like s3://BUCKET/PATH or file:///PATH"
            ) from None
        self._url = url
        self._root = fingerprint.key.hex()

    def offers(self, chain: Chain, start: int) -> dict[Label, int]:
        """The blobs after `start` tokens that lie on a chain, with their sizes."""
        found = {}
        for page in self._store.list(f"{self._root}/{chain.parent(start).hex()}/", chunk_size=1000):
            for item in page:
                name = _NAME.fullmatch(item["path"].rpartition("/")[2])
                if name and start in (chunk_start(end := int(name[1])), chunk_start(end - 1)):
                    label = chain.label(Kind(name[3]), start, end)
                    if label.key.hex() == name[2]:
                        found[label] = item["size"]
        return found

    def download(self, label: Label) -> Iterator[Any]:
        """The blob in pieces."""
        yield from self._store.get(self._path(label)).stream(MIB)

    def has(self, label: Label) -> bool:
        try:
            self._store.head(self._path(label))
        except FileNotFoundError:
            return False
        return True

    def upload(self, label: Label, path: str) -> None:
        with open(path, "rb") as file:
            self._store.put(self._path(label), file, chunk_size=8 * MIB, max_concurrency=2)

    @cached_property
    def _store(self) -> Any:
        """Made at first use, since a shared directory may be absent at mount and appear later."""
        return obstore.store.from_url(self._url, **({} if self._local else _NETWORK))

    def _path(self, label: Label) -> str:
        return f"{self._root}/{label.parent.hex()}/{label.end}.{label.key.hex()}.{label.kind}"
