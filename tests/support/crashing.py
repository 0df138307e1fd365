"""The kvfs command, made to die at the Nth change to its cache directory.

Counting starts when the file named by $CRASH_FILE appears, holding N.
"""

import os
import signal
import sqlite3
import sys
from pathlib import Path

from kvfs.cli import main
from kvfs.files.database import Database

trigger, steps = Path(os.environ["CRASH_FILE"]), []


def step():
    if trigger.exists():
        steps.append(None)
        if len(steps) == int(trigger.read_text()):
            os.kill(os.getpid(), signal.SIGKILL)


def audit(event, arguments):
    opens_to_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if opens_to_write or event in ("os.rename", "os.remove"):
        step()


def traced(*arguments, connect=sqlite3.connect, **options):
    database = connect(*arguments, **options)
    database.set_trace_callback(lambda statement: statement == "COMMIT" and step())
    return database


def applied(*arguments, apply=Database.apply):
    apply(*arguments)
    step()


sys.addaudithook(audit)
sqlite3.connect, Database.apply = traced, applied
main()
