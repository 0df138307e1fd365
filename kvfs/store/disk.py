"""The blob files in a cache directory. Keeps no state, so any thread may call it."""

import errno
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import xxhash

from kvfs.errors import BadBlob, describe
from kvfs.sizes import GIB, KIB
from kvfs.store.blob import CHECKSUM_FROM, MAX_HEAD_BYTES, Head, parse_head
from kvfs.store.keys import Key, Kind

# Small enough to be checksummed while it is still in the processor's cache, and to keep
# the kernel reading ahead.
_READ_BYTES = 256 * KIB
# Any other error, like a lack of descriptors or memory, says nothing against the blob.
_ITS_OWN_FAULTS = {errno.ENOENT, errno.EIO, errno.EBADMSG, errno.EUCLEAN}
# Tells backup programs to skip the directory. The signature is the standard's.
_TAG_NAME = "CACHEDIR.TAG"
_TAG = "Signature: 8a477f597d28d172789f06886806bc55\n# kvfs can compute these files again.\n"


class BlobFile(NamedTuple):
    """What it takes to read a blob into a sequence."""

    key: Key
    size: int
    kind: Kind
    start: int
    end: int


class Disk:
    def __init__(self, root: Path, *, page_cache: bool = True) -> None:
        self.page_cache = page_cache
        self.blobs = root / "blobs"
        self.temporaries = root / "tmp"

    def prepare(self) -> None:
        """Make the directories, and remove what a crash left half written."""
        for directory in self.blobs, self.temporaries:
            directory.mkdir(mode=0o700, exist_ok=True)
        for path in self.temporaries.iterdir():
            path.unlink()
        with suppress(OSError):  # the disk may be full
            if not (tag := self.blobs / _TAG_NAME).exists() or tag.read_bytes() != _TAG.encode():
                tag.write_text(_TAG)

    def names(self) -> list[str]:
        """Of the files that should be blobs. A restored backup has no such directory."""
        names = os.listdir(self.blobs) if self.blobs.exists() else []
        return [name for name in names if name != _TAG_NAME]

    def path(self, key: Key) -> str:
        return f"{self.blobs}/{key.hex()}"

    def spare_bytes(self) -> int:
        """Free space, less the last GiB. A filesystem no larger than that keeps a tenth."""
        usage = os.statvfs(self.blobs)
        size = usage.f_blocks * usage.f_frsize
        return usage.f_bavail * usage.f_frsize - (GIB if size > GIB else size // 10)

    def read_head(self, name: str) -> tuple[Head, os.stat_result]:
        """Check what is cheap to check of a file in `blobs`: its head, name and size."""
        with self._reading(f"{self.blobs}/{name}") as fd:
            head, stat = _own_head(fd, name), os.fstat(fd)
        head.verify(stat.st_size, head.checksum)
        return head, stat

    def read(self, key: Key, buffer: memoryview | None = None) -> memoryview:
        """Verify a blob and return its payload in `buffer`. Without a buffer, only verify."""
        with self._reading(self.path(key)) as fd:
            head = _own_head(fd, key.hex())
            head.verify(os.fstat(fd).st_size, head.checksum)
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_SEQUENTIAL)
            scrap = memoryview(bytearray(_READ_BYTES if buffer is None else 0))
            checksum, offset = xxhash.xxh3_64(), 0
            while True:
                space = scrap if buffer is None else buffer[offset : offset + _READ_BYTES]
                if not (count := os.preadv(fd, [space], offset)):
                    break
                checksum.update(space[0 if offset else CHECKSUM_FROM : count])
                offset += count
        head.verify(offset, checksum.intdigest())
        return scrap[:0] if buffer is None else buffer[head.payload_offset : head.size]

    def write(self, key: Key, fill: Callable[[str], None]) -> None:
        """`fill` writes the blob to the path that it is given."""
        with self.temporary() as file:
            fill(file.name)
            self.flush(file)
            self.publish(file, key)

    @contextmanager
    def temporary(self) -> Iterator[BinaryIO]:
        path = self.temporaries / secrets.token_hex(8)
        try:
            with open(path, "x+b") as file:
                yield file
        finally:
            path.unlink(missing_ok=True)

    def flush(self, temporary: BinaryIO) -> None:
        temporary.flush()
        if not self.page_cache:
            os.fdatasync(temporary.fileno())  # the kernel drops clean pages only
            self.drop_pages(temporary.fileno())

    def publish(self, temporary: BinaryIO, key: Key) -> None:
        """Turn a flushed temporary file into a blob. No fsync: a torn blob fails its checksum."""
        os.rename(temporary.name, self.path(key))

    def is_in_page_cache(self, key: Key, size: int) -> bool:
        """Judged by the last byte, since reading a head brings in the first."""
        if hasattr(os, "RWF_NOWAIT"):  # conda's Python is built without it
            with suppress(OSError), open(self.path(key), "rb", buffering=0) as file:
                return os.preadv(file.fileno(), [bytearray(1)], size - 1, os.RWF_NOWAIT) > 0
        return False

    def load_pages(self, key: Key, size: int) -> None:
        """Any fault is left for `read` to find. POSIX_FADV_WILLNEED takes twice as long."""
        with (
            suppress(OSError),
            open(self.path(key), "rb", buffering=0) as file,
            open(os.devnull, "wb", buffering=0) as nowhere,
        ):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_SEQUENTIAL)
            os.sendfile(nowhere.fileno(), file.fileno(), 0, size)

    def drop_pages(self, fd: int) -> None:
        if not self.page_cache:
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)

    @contextmanager
    def _reading(self, path: str) -> Iterator[int]:
        try:
            fd = os.open(path, os.O_RDONLY)
            try:
                yield fd
                self.drop_pages(fd)
            finally:
                os.close(fd)
        except OSError as error:
            if error.errno not in _ITS_OWN_FAULTS:
                raise
            raise BadBlob(f"unreadable: {describe(error)}") from error


def _own_head(fd: int, name: str) -> Head:
    head = parse_head(os.pread(fd, MAX_HEAD_BYTES, 0))
    if head.label.key.hex() != name:
        raise BadBlob("damaged: its header does not match its name")
    return head
