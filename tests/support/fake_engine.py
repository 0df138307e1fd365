"""An engine with no model, for the layers above it. Its work takes time only on trio's clock.

A token is a byte, a sequence's state is its tokens, and the next token is a hash of them all. So
an answer from wrong state is wrong, and `reply` says what the right one is.
"""

import re
import zlib
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import trio

from kvfs.engine.settings import Layout, Mode, Settings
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
    size, eos, longest_piece, suppressed = _END + 1, _END, 1, ()
    control_pattern = re.compile("((?!))")

    def tokenize(self, text, restore=str):
        return as_tokens(restore(text).encode())

    def piece(self, token):
        return bytes([token])

    def text(self, tokens):
        return bytes(tokens.tolist()).decode(errors="replace")

    def ends_turn(self, token):
        return token == _END

    is_control = ends_turn


class FakeContext:
    sequences = 8

    def __init__(self):
        self.cells = defaultdict(bytearray)
        self.decoded = 0

    def decode(self, spans):
        rows = []
        for sequence, start, tokens, wants_logits in spans:
            assert start == self.length(sequence)
            self.cells[sequence] += bytes(map(int, tokens))
            self.decoded += len(tokens)
            if wants_logits:
                rows.append(logits := np.zeros(FakeVocabulary.size, np.float32))
                logits[_next_token(self.cells[sequence])] = 1
        return rows

    def fork(self, source, target, length):
        self.cells[target] = self.cells[source][:length]

    def drop(self, sequence):
        self.cells[sequence].clear()

    def clear(self):
        self.cells.clear()

    def length(self, sequence):
        return len(self.cells[sequence])

    def save_chunk(self, sequence, start, end):
        return memoryview(self.cells[sequence][start:end])

    def load_chunk(self, sequence, state, start, end):
        assert start == self.length(sequence)
        self.cells[sequence] += state[: end - start]

    def save_file(self, sequence, tokens, path):
        Path(path).write_bytes(self.cells[sequence])


class FakeEngine:
    layout = Layout(Mode.CHUNKS, chunk_bytes=(0, 1))

    def __init__(self):
        self.context = FakeContext()
        self.model = SimpleNamespace(
            name="fake",
            architecture="fake",
            context_size=65536,
            settings=Settings("fake"),
            vocabulary=FakeVocabulary(),
        )

    async def run(self, work, *arguments):
        before = self.context.decoded
        result = work(*arguments)
        with trio.CancelScope(shield=True):
            await trio.sleep(SECONDS_A_TOKEN * (self.context.decoded - before))
        return result
