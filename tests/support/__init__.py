"""What many tests share."""

import errno
import json
import os
import random
import subprocess
import sys
import tarfile
import time
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path

import pytest

from harness import BIN, ENV

CHECKPOINTED = ["tiny-swa", "tiny-hybrid", "tiny-hybrid-conv", "tiny-recurrent"]
CHUNKED = ["tiny-dense", "tiny-mla", *CHECKPOINTED]
TINY = [*CHUNKED, "tiny-indexed"]
DENSE_AND_HYBRID = ["tiny-dense", "tiny-hybrid"]
ANSWER_TOKENS = 32
SEEDS = range(int(os.environ.get("KVFS_TEST_SEEDS", 1)))
KILLS = 30 * len(SEEDS)
CUT = "ask: its answer was cut short by max_tokens"  # the tiny models never end by themselves

_WORDS = [
    "amber",
    "basket",
    "candle",
    "delta",
    "ember",
    "forest",
    "garden",
    "harbor",
    "island",
    "jacket",
    "kettle",
    "ladder",
    "meadow",
    "needle",
    "orchard",
    "pepper",
    "quarry",
    "river",
    "saddle",
    "timber",
    "umbrella",
    "valley",
    "window",
    "yellow",
    "zinc",
]


def text(length, seed=0):
    """Exactly `length` characters, each a token of the tiny models. Seeds differ at the start."""
    rng = random.Random(seed)
    words = " ".join(rng.choices(_WORDS, k=length // 4 + 1))
    return f"{chr(ord('A') + seed % 26)}{seed} {words}"[:length]


@contextmanager
def fails_with(code):
    with pytest.raises(OSError) as caught:
        yield
    assert errno.errorcode[caught.value.errno] == errno.errorcode[code]


def flip_byte(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0x55
    path.write_bytes(data)


def blob_file(mount, prefix, name):
    """The file in the cache directory that the mount shows under a name."""
    shown = (mount / prefix / "chunks" / name).read_bytes()
    return next(path for path in mount.blobs() if path.read_bytes() == shown)


def said(response):
    return response.choices[0].message.content


def cached(response):
    return response.usage.prompt_tokens_details.cached_tokens


def scripted(reply):
    """Options that make a tiny model say exactly this."""
    return {"extra_body": {"grammar": f"root ::= {json.dumps(reply)}"}, "max_tokens": 999}


needs_root = pytest.mark.skipif(os.getuid() != 0, reason="it mounts filesystems, which needs root")

UNFORKED = [sys.executable, BIN / "kvfs"]  # for a test of what an interpreter loads
# How to start a daemon that sees its callers' pids, and one to which they are all 0.
CONTAINED = [sys.executable, Path(__file__).with_name("contained.py"), BIN / "kvfs"]
with_and_without_pids = pytest.mark.parametrize(
    "command",
    [pytest.param(None, id="pids"), pytest.param(CONTAINED, id="pid 0", marks=needs_root)],
)


def read_answer(path, seconds=3):
    """An answer may be hidden for 2 seconds from a caller that looks like a copier."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return path.read_text()
        except FileNotFoundError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)


def untar(files, root, target, stall_before=None, seconds=0):
    """Extract files from under `root` with tar, in this order, from a stream that may stall."""
    archive, stall = BytesIO(), 0
    with tarfile.open(fileobj=archive, mode="w", format=tarfile.GNU_FORMAT) as writer:
        for path in files:
            stall = archive.tell() if path == stall_before else stall
            writer.add(path, path.relative_to(root))
    target.mkdir(exist_ok=True)
    with subprocess.Popen(["tar", "-b1", "-xC", target], stdin=subprocess.PIPE, bufsize=0) as tar:
        tar.stdin.write(archive.getvalue()[:stall])
        time.sleep(seconds)
        tar.communicate(archive.getvalue()[stall:])
    if tar.returncode:
        raise subprocess.CalledProcessError(tar.returncode, "tar")


def files_in(directory):
    return sorted(path for path in directory.rglob("*") if path.is_file())


def kvfs(*arguments, env=None, within=()):
    """Run the command, under the command `within` if there is one."""
    command = [*within, BIN / "kvfs", *map(str, arguments)]
    return subprocess.run(
        command, env=ENV | (env or {}), capture_output=True, text=True, timeout=90
    )


def assert_refused(done, cause):
    """A failed start is one line."""
    assert done.returncode != 0
    assert len(done.stderr.splitlines()) == 1, done.stderr
    assert cause in done.stderr, done.stderr


def snapshot(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
