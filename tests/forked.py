"""Running a Python script in a fork of an interpreter that has already imported kvfs.

The tests start over a thousand daemons, and imports are most of a start.
"""

import multiprocessing
import os
import runpy
import subprocess
import sys
from contextlib import suppress

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(
    # Each fork reads this process's main module again, which is pytest's.
    [
        "pytest",
        "kvfs.cli.catalog",
        "kvfs.daemon.default_dir",
        "kvfs.daemon.main",
        "kvfs.http.server",
        "kvfs.store.bucket",
    ]
)


class Forked:
    """What the tests use of a `subprocess.Popen`."""

    def __init__(self, command, env, log):
        self.args = [*map(str, command)]
        self._process = _forks.Process(target=_run, args=(self.args, env, log), daemon=True)
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout):
        self._process.join(timeout)
        if (status := self.poll()) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return status

    def send_signal(self, number):
        with suppress(ProcessLookupError):  # the server has reaped it, and not yet said so
            if self.poll() is None:
                os.kill(self.pid, number)

    def kill(self):
        self._process.kill()


def _run(command, env, log):
    with open(log, "ab") as errors:
        os.dup2(errors.fileno(), 2)
    os.environ.clear()
    os.environ.update(env)
    sys.argv = command
    runpy.run_path(command[0], run_name="__main__")
