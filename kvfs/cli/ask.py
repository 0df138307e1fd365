"""`kvfs ask`: a named ask, from its writing to its removal."""

import json
import os
import sys
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

from kvfs.cli.client import cause_in, require_inside
from kvfs.cli.progress import Progress
from kvfs.errors import BadInput, Failed, describe
from kvfs.names import ASK, OPTIONS, SAY, SOURCES


def ask(prefix: Path, question: str | None, options: dict[str, Any], *, say: bool) -> None:
    require_inside(prefix)
    if not any((prefix / name).is_file() for name in SOURCES):
        raise BadInput(f"{prefix} has no source: write its system file, or use kvfs warm")
    text = b"\n\n".join(filter(None, [os.fsencode(question or ""), _input(question is None)]))
    stem = f"kvfs-{os.urandom(6).hex()}."
    name, answer = stem + (SAY if say else ASK), prefix / f"{stem}answer"
    files = {stem + OPTIONS: json.dumps(options).encode()} if options else {}
    with ExitStack() as cleaning, Progress(prefix, name) as progress:
        for file in (*files, name):
            cleaning.callback((prefix / file).unlink, missing_ok=True)
        cleaning.callback(answer.unlink, missing_ok=True)  # which cancels one that is running
        try:
            for file, data in (files | {name: text}).items():
                with open(prefix / file, "wb", opener=partial(os.open, mode=0o600)) as out:
                    out.write(data)
            _copy(answer, progress)
        except BrokenPipeError:
            raise
        except OSError as error:
            said = cause_in(prefix, stem) or describe(error)
            raise Failed(said.replace(stem + OPTIONS, "the flags")) from None
        if cause := cause_in(prefix, stem, "cut short"):
            raise Failed(cause)


def _input(needed: bool) -> bytes:
    if sys.stdin is None or (sys.stdin.isatty() and not needed):
        return b""
    if sys.stdin.isatty():
        print("Type the question, and end it with Ctrl-D.", file=sys.stderr)
    return sys.stdin.buffer.read()


def _copy(answer: Path, progress: Progress) -> None:
    out, last = sys.stdout.buffer, b"\n"
    with open(answer, "rb", buffering=0) as pieces:
        try:
            while piece := pieces.read(65536):
                progress.stop()
                out.write(last := piece)
                out.flush()
        finally:
            with suppress(BrokenPipeError):
                out.write(b"" if last.endswith(b"\n") else b"\n")
                out.flush()
