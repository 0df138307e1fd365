"""An engine with no model, for the layers above it. Its work takes time only on trio's clock.

A token is a byte, a sequence's state is its tokens, and the next token is a hash of them all. So
an answer from wrong state is wrong, and `reply` says what the right one is.
"""

import zlib
from collections import defaultdict
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import trio

from kvfs.engine.facts import Facts
from kvfs.engine.messages import Decoded, Drawn, Drew, Span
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
    controls = user_defined = turn_ends = ()
    bos_text = eos_text = ""

    def tokenize(self, text, restore=None):
        return as_tokens(text.encode())

    def plain(self, texts):
        return [*map(self.tokenize, texts)]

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
        return self._decode(spans)

    def generate(self, sequences, one_step):
        cells = ((sequence, self.cells[sequence]) for sequence in sequences)
        return self._decode([Span(n, len(held), [_next_token(held)], 1) for n, held in cells])

    def _decode(self, spans):
        self.before_decode(spans)
        drew = []
        for sequence, start, tokens, rows in spans:
            assert start == len(self.cells[sequence])
            self.cells[sequence] += bytes(map(int, tokens))
            self.decoded += len(tokens)
            drew += [Drew([Drawn(_next_token(self.cells[sequence]), True)])] * rows
        return Decoded(drew, 0)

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
    """It serves as its own profile too."""

    layout = verdict = Layout(Mode.CHUNKS, chunk_bytes=(0, 1))
    facts, context_size = Facts("fake", 65536, None, False, None, None, {}), 65536
    vocabulary, sequences, is_identified = FakeVocabulary(), 8, True
    pid = notice = failure = None

    def __init__(self, disk, name="fake"):
        self.settings, self.fingerprint = Settings(name), Fingerprint.of({"weights": name})
        self.worker, self.starts, self.is_alive = FakeWorker(disk), 0, False
        self.load_seconds, self.fault = 0, None

    def recognizes(self, fingerprint):
        return fingerprint == self.fingerprint

    def dismiss_helpers(self):
        pass

    async def start(self):
        self.is_alive = True
        self.starts += 1
        await trio.sleep(self.load_seconds)
        if self.fault:
            raise self.fault
        self.worker.cells.clear()

    async def stop(self):
        self.is_alive = False

    async def run(self, work, *arguments):
        assert self.is_alive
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
