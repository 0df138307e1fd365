"""Running under jemalloc, which makes a long prefill on the CPU about a fifth faster.

llama.cpp keeps its attention tiles in a buffer from `new[]`. The C library aligns that to 16
bytes, so wide vector loads straddle cache lines unless it is lucky. jemalloc starts every large
allocation on a cache line.
"""

import os
import platform
import sys
from ctypes.util import find_library

JEMALLOC = "libjemalloc.so.2"


def restart_under_jemalloc() -> None:
    """Run this process's command again in its place, unless the user has set LD_PRELOAD.

    An allocator can only be replaced at a program's start, so call this before doing anything.
    """
    preloaded = os.environ.get("LD_PRELOAD")
    if preloaded == JEMALLOC:
        del os.environ["LD_PRELOAD"]  # fusermount3 is setuid, and would complain of it
    elif preloaded is None and _helps():
        command = [sys.executable, *sys.orig_argv[1:]]
        os.execve(sys.executable, command, os.environ | {"LD_PRELOAD": JEMALLOC})


def _helps() -> bool:
    # ARM's vectors are mostly 16 bytes, and there jemalloc aborts if built for smaller pages.
    return platform.machine() == "x86_64" and find_library("jemalloc") == JEMALLOC
