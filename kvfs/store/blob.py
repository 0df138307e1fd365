"""The blob file: a fixed preamble, a msgpack header, then llama.cpp's bytes, never parsed."""

import struct
from functools import lru_cache
from typing import NamedTuple

import msgpack
import xxhash

from kvfs.errors import BadBlob
from kvfs.store.keys import CHUNK_TOKENS, KEY_BYTES, Fingerprint, Kind, Label
from kvfs.tokens import TOKEN_BYTES

Bytes = bytes | bytearray | memoryview

MAGIC = b"KVFS"
FORMAT = 1
MAX_HEAD_BYTES = 4096
# Magic, format and checksum, then the header's and the payload's length.
_PREAMBLE = struct.Struct("<4sIQIQ")
CHECKSUM_FROM = 16  # the checksum covers everything after itself


class Head(NamedTuple):
    """Everything in a blob before its payload."""

    fingerprint: Fingerprint
    label: Label
    checksum: int
    payload_offset: int
    size: int

    def verify(self, size: int, checksum: int) -> None:
        if size != self.size:
            fault = "truncated" if size < self.size else "too long"
            raise BadBlob(f"{fault}: {size} bytes instead of {self.size}")
        if checksum != self.checksum:
            raise BadBlob("damaged: its checksum does not match")


def _header(fingerprint: Fingerprint, label: Label) -> bytes:
    return bytes(msgpack.packb({"fingerprint": fingerprint.text, **label._asdict()}))


def blob_size(fingerprint: Fingerprint, label: Label, payload_size: int) -> int:
    return _PREAMBLE.size + len(_header(fingerprint, label)) + payload_size


def pack_head(fingerprint: Fingerprint, label: Label, payload: Bytes) -> bytes:
    header = _header(fingerprint, label)
    lengths = len(header), len(payload)
    checksum = xxhash.xxh3_64(_PREAMBLE.pack(MAGIC, FORMAT, 0, *lengths)[CHECKSUM_FROM:] + header)
    checksum.update(payload)
    return _PREAMBLE.pack(MAGIC, FORMAT, checksum.intdigest(), *lengths) + header


def write_blob(path: str, fingerprint: Fingerprint, label: Label, payload: Bytes) -> None:
    """Into a file that the store has made for it."""
    with open(path, "r+b") as file:
        file.write(pack_head(fingerprint, label, payload))
        file.write(payload)


def starts_like_a_blob(data: Bytes) -> bool:
    return MAGIC.startswith(bytes(data[: len(MAGIC)]))


def head_is_complete(data: Bytes) -> bool:
    """Whether enough of a blob has arrived for `parse_head` to judge it."""
    if len(data) < _PREAMBLE.size:
        return False
    header_size: int = _PREAMBLE.unpack_from(data)[3]
    return len(data) >= min(_PREAMBLE.size + header_size, MAX_HEAD_BYTES)


def parse_head(data: Bytes) -> Head:
    """Read a blob's head from its first bytes, without checking the payload."""
    if not starts_like_a_blob(data):
        raise BadBlob("damaged, or not a kvfs blob")
    if not head_is_complete(data):
        raise BadBlob(f"truncated: only {len(data)} bytes")
    _, version, checksum, header_size, payload_size = _PREAMBLE.unpack_from(data)
    if version != FORMAT:
        raise BadBlob(f"damaged, or of another kvfs: its format is {version}, not {FORMAT}")
    offset = _PREAMBLE.size + header_size
    try:
        fields = msgpack.unpackb(data[_PREAMBLE.size : min(offset, MAX_HEAD_BYTES)])
        fingerprint = _fingerprint(fields["fingerprint"])
        label = Label(Kind(fields["kind"]), fields["parent"], fields["start"], fields["tokens"])
    except (ValueError, TypeError, KeyError, RecursionError):
        raise BadBlob("damaged: its header is unreadable") from None
    if not _plausible(label):
        raise BadBlob("damaged: its header is impossible")
    return Head(fingerprint, label, checksum, offset, offset + payload_size)


@lru_cache(maxsize=64)
def _fingerprint(text: str) -> Fingerprint:
    """One object for the many blobs of a model. Raises if the text holds no settings."""
    return Fingerprint.of(Fingerprint(text).settings)


def _plausible(label: Label) -> bool:
    return (
        (type(label.parent), type(label.start), type(label.tokens)) == (bytes, int, bytes)
        and len(label.parent) == KEY_BYTES
        and 0 <= label.start < 2**31
        and label.start % CHUNK_TOKENS == 0
        and len(label.tokens) % TOKEN_BYTES == 0
        and len(label.tokens) <= CHUNK_TOKENS * TOKEN_BYTES
    )
