"""Runs a command in a pid namespace of its own, as a container would, and passes SIGTERM on."""

import ctypes
import signal
import subprocess
import sys

CLONE_NEWPID = 0x20000000

assert ctypes.CDLL(None).unshare(CLONE_NEWPID) == 0
child = subprocess.Popen(["setpriv", "--pdeathsig", "KILL", *sys.argv[1:]])
signal.signal(signal.SIGTERM, lambda *arguments: child.terminate())
sys.exit(child.wait())
