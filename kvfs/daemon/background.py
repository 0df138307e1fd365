"""Running the daemon in the background.

It is a new process rather than a fork, which threads make unsafe. Its options go through a
pipe, so that the API key is not on its command line.
"""

import faulthandler
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from kvfs.daemon.config import Config
from kvfs.errors import CannotStart, KvfsError, describe

_READY = "kvfs is ready"
_MOST_LOG_BYTES = 2**20


def start(config: Config) -> str:
    """Returns when the mount is ready, with anything that the daemon has to say."""
    daemon = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        errors="replace",
        start_new_session=True,
        cwd="/",
    )
    assert daemon.stdin is not None and daemon.stdout is not None
    try:
        with daemon.stdin, daemon.stdout:
            daemon.stdin.write(config.to_json())
            daemon.stdin.close()
            verdict = daemon.stdout.readline().strip()
    except KeyboardInterrupt:
        daemon.terminate()
        raise
    if not verdict.startswith(_READY):
        status = daemon.wait()
        raise CannotStart(verdict or f"the daemon died (status {status}): try --foreground")
    return verdict.removeprefix(_READY).strip()


def _main() -> None:
    from kvfs.daemon.main import run

    config = Config.from_json(sys.stdin.read())
    # The pipe moves to a private descriptor, so that no library or helper can print to it.
    with open(os.dup(1), "w", errors="backslashreplace") as verdict:
        os.dup2(2, 1)

        def ready(notice: str | None) -> None:
            _log_to(Path(config.cache_dir) / "kvfs.log")
            print(_READY, notice or "", file=verdict)
            verdict.close()

        try:
            run(config, ready)
        except (KvfsError, OSError) as error:
            print(describe(error), file=sys.stderr if verdict.closed else verdict)
            sys.exit(1)


def _log_to(path: Path) -> None:
    """Only Python's output goes there. What llama.cpp prints can quote users' text."""
    with suppress(OSError):  # a full disk is no reason not to serve
        long = path.exists() and path.stat().st_size > _MOST_LOG_BYTES
        sys.stderr = path.open("w" if long else "a", buffering=1, errors="backslashreplace")
        faulthandler.enable()


if __name__ == "__main__":
    _main()
