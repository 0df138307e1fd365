"""A child's start, and the loop that serves the daemon's calls."""

import ctypes
import importlib.util
import os
import resource
import signal
import sys
import threading
import traceback
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

_PR_SET_PDEATHSIG = 1


def _serve(server: object, line: int) -> None:
    connection = Connection(line)
    with suppress(EOFError, ConnectionError):
        while True:
            method, arguments = connection.recv()
            try:
                reply: tuple[object, object] = getattr(server, method)(*arguments), None
            except Exception as error:
                error.add_note(traceback.format_exc())
                reply = None, error
            connection.send(reply)
    os._exit(0)


def _main(role: str, daemon: int, note: int, *lines: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != daemon:
        return
    # A terminal or a service manager signals all processes, and the daemon still needs this one.
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core would hold users' text
    Path("/proc/self/comm").write_text(f"kvfs-{role}")
    # Only the bindings are used. The package's own start takes three times as long, and 20 MB.
    if spec := importlib.util.find_spec("llama_cpp"):
        package = sys.modules.setdefault("llama_cpp", importlib.util.module_from_spec(spec))
        vars(package)["__getattr__"] = partial(
            getattr, importlib.import_module("llama_cpp.llama_cpp")
        )

    if role == "engine":
        from kvfs.engine.native.worker import Worker

        worker = Worker(note)
        threading.Thread(target=_serve, args=(worker, lines[1])).start()
        _serve(worker, lines[0])
    else:
        from kvfs.engine.native.reader import STACK_BYTES, Reader

        threading.stack_size(STACK_BYTES)
        threading.Thread(target=_serve, args=(Reader(), lines[0])).start()


if __name__ == "__main__":
    _main(sys.argv[1], *map(int, sys.argv[2:]))
