"""A line of progress on a terminal's standard error, while the caller waits in the mount."""

import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Self

from kvfs.cli.client import report
from kvfs.daemon.mounts import mount_around
from kvfs.names import OVERVIEW

_EVERY_SECONDS = 0.3
_ERASE = "\r\033[K"


class Progress:
    def __init__(self, prefix: Path, ask: str = "") -> None:
        self._mount = mount_around(prefix)
        path = str(prefix.relative_to(self._mount))
        self._names = path, f"{path}/{ask}"
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._draw, daemon=True)

    def __enter__(self) -> Self:
        if sys.stderr.isatty():
            self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def stop(self) -> None:
        self._done.set()
        if self._thread.is_alive():
            self._thread.join()

    def _draw(self) -> None:
        drawn = False
        with suppress(OSError):  # the report is only for the mount's owner
            while not self._done.wait(_EVERY_SECONDS):
                print(_ERASE + self._line(), end="", file=sys.stderr, flush=True)
                drawn = True
        print(_ERASE * drawn, end="", file=sys.stderr, flush=True)

    def _line(self) -> str:
        for job in report(self._mount, OVERVIEW)["work"]:
            if job["name"] in self._names:
                if job["generated"]:
                    return f"generated {job['generated']:,} tokens"
                return f"prefilling {job['done']:,}/{job['total']:,} tokens"
        return "waiting"
