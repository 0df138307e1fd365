"""What can go wrong. Each message is one line that tells the user what to do."""

from collections.abc import Mapping
from typing import TypeVar

Entry = TypeVar("Entry")


class KvfsError(Exception):
    """A fault that kvfs expects and reports. The disk's own faults stay `OSError`."""


class BadInput(KvfsError):
    """Text, JSON or an option that cannot be used."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class Forgotten(BadInput):
    """An earlier reply whose conversation is no longer kept."""


class Unfinished(BadInput):
    """Text or JSON with nothing wrong but that it stops too soon."""


class TooLong(KvfsError):
    """A prompt that does not fit the context. Agents know these words, and then compact."""

    def __init__(self, tokens: int, most: int) -> None:
        super().__init__(tokens, most)

    def __str__(self) -> str:
        return (
            "prompt is too long: {} tokens > {} maximum, which exceeds the available context size: "
            "shorten it, or raise --ctx-size"
        ).format(*self.args)


class TooLarge(KvfsError):
    """A file or request body past its size limit."""


class OverQuota(KvfsError):
    """State that the quota has no room for."""


class Busy(KvfsError):
    """Something that is pinned, in use or still running."""


class Overloaded(KvfsError):
    """A queue that is full."""


class Stopped(KvfsError):
    """Work that was cancelled before it ended."""


class Failed(KvfsError):
    """Work that the model could not do."""


class BadBlob(KvfsError):
    """Bytes that are not the blob they should be."""


class CannotStart(KvfsError):
    """A model, mount point, port or cache directory that cannot be used."""


UNEXPECTED = "kvfs failed: see kvfs.log in the cache directory"


def describe(error: Exception) -> str:
    """The line that a user sees for an error."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return " ".join(str(error).split())


def look_up(table: Mapping[type, Entry], error: Exception) -> Entry | None:
    """What a table says of an error's class, or else of the nearest that it derives from."""
    return next((table[kind] for kind in type(error).__mro__ if kind in table), None)
