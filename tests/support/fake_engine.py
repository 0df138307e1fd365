"""An engine with no model, for the layers above it. Its work takes time only on trio's clock.

A token is a byte, a sequence's state is its tokens, and the next token is a hash of them all. So
an answer from wrong state is wrong, and `reply` says what the right one is.
"""

import re
import zlib
from collections import defaultdict
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import trio

from kvfs.engine.messages import Decoded, Drawn, Facts
from kvfs.engine.settings import Layout, Mode, Settings
from kvfs.store.blob import write_blob
from kvfs.store.keys import Fingerprint
from kvfs.tokens import as_tokens

SECONDS_A_TOKEN = 0.001
_END = 256


def _next_token(tokens):
    return ord("a") + zlib.crc32(bytes(tokens)) % 26


def reply(prompt, count):
    tokens = bytearray(prompt.encode())
    for _ in range(count):
        tokens.append(_next_token(tokens))
    return tokens[-count:].decode()


class FakeVocabulary:
    size, longest_piece = _END + 1, 1
    control_pattern = re.compile("((?!))")

    def tokenize(self, text, restore=str):
        return as_tokens(restore(text).encode())

    def check(self, sampling):
        pass

    def piece(self, token):
        return bytes([token])

    def text(self, tokens):
        return bytes(tokens.tolist()).decode(errors="replace")

    def ends_turn(self, token):
        return token == _END

    is_control = ends_turn


class FakeWorker:
    def __init__(self, disk):
        self.disk, self.cells = disk, defaultdict(bytearray)
        self.decoded = 0
        self.before_decode = lambda spans: None  # where a test can put a fault

    def decode(self, spans, resumes):
        self.before_decode(spans)
        drawn = []
        for sequence, start, tokens, wants_logits in spans:
            assert start == len(self.cells[sequence])
            self.cells[sequence] += bytes(map(int, tokens))
            self.decoded += len(tokens)
            drawn += [Drawn(_next_token(self.cells[sequence]), True)] * wants_logits
        return Decoded([drawn], 0)

    def generate(self, spans, most):
        return self.decode(spans, None)

    def fork(self, source, target, length):
        self.cells[target] = self.cells[source][:length]

    def drop(self, sequence):
        self.cells[sequence].clear()

    def restore(self, sequence, blobs, end):
        for blob in blobs:
            assert blob.start == len(self.cells[sequence])
            state = self.disk.read(blob.key, memoryview(bytearray(blob.size)))
            self.cells[sequence] += state[: end - blob.start]

    def save_file(self, sequence, tokens, path):
        Path(path).write_bytes(self.cells[sequence])


class FakeEngine:
    layout = Layout(Mode.CHUNKS, chunk_bytes=(0, 1))
    fingerprint = Fingerprint.of({"weights": "fake"})
    model = Facts("fake", "fake", 65536, None, {})
    settings, vocabulary = Settings("fake"), FakeVocabulary()
    sequences, is_alive, pid = 8, True, None

    def __init__(self, disk):
        self.worker, self.starts = FakeWorker(disk), 1

    async def run(self, work, *arguments):
        before = self.worker.decoded
        result = work(*arguments)
        with trio.CancelScope(shield=True):
            await trio.sleep(SECONDS_A_TOKEN * (self.worker.decoded - before))
        return result

    async def until_dead(self):
        await trio.sleep_forever()

    def capture(self, sequence, label):
        state = self.worker.cells[sequence][label.start : label.end]
        write = partial(write_blob, fingerprint=self.fingerprint, label=label, payload=state)
        return SimpleNamespace(size=len(state), write=write, is_held=False)

    def nudge(self):
        pass

    def restart(self):
        self.worker.cells.clear()
        self.starts += 1
