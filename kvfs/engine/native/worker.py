"""What the daemon can ask of the engine's process.

`write` and `release` come on a thread of their own, and everything else on the main one.
"""

import os
import time
from collections.abc import Sequence
from contextlib import suppress

from kvfs.engine.messages import (
    NUDGE_OFFSET,
    Decoded,
    Drawn,
    NoRoom,
    NotANumber,
    Resumption,
    Span,
    Unusable,
)
from kvfs.engine.native.context import Context, Logits
from kvfs.engine.native.ggml import free_gpu_bytes, tensor_sizes
from kvfs.engine.native.model import Model
from kvfs.engine.native.probe import probe
from kvfs.engine.native.restoring import Restorer
from kvfs.engine.native.sampler import Sampler
from kvfs.engine.offload import Survey
from kvfs.engine.settings import Layout, Mode, Settings
from kvfs.engine.weights import model_files
from kvfs.errors import Failed, KvfsError
from kvfs.store.blob import write_blob
from kvfs.store.disk import BlobFile, Disk
from kvfs.store.keys import Fingerprint, Kind, Label
from kvfs.tokens import Tokens

# A round trip for every token would slow a fast model, so they go out this often.
_BURST_SECONDS = 0.04


class Worker:
    def __init__(self, note: int) -> None:
        self._note = note
        self._captures: dict[int, memoryview] = {}
        self._drawing: dict[int, Sampler] = {}  # by sequence

    # Starting

    def survey(self, settings: Settings) -> Survey | None:
        """None unless it is for kvfs to say how many layers go to a GPU."""
        if settings.n_gpu_layers is None and (free := free_gpu_bytes()):
            return Survey(free, tensor_sizes(model_files(settings.model)))
        return None

    def load(self, settings: Settings, disk: Disk) -> None:
        self._model, self._disk = Model(settings), disk

    def probe(self, mode: Mode) -> Layout | None:
        return probe(self._model, mode)

    def open(self, mode: Mode) -> None:
        settings = self._model.settings
        assert settings.ctx_size is not None
        self._context = Context(self._model, mode, settings.ctx_size, settings.parallel)
        self._restorer = Restorer(self._context, self._disk, self._note)

    # Computing

    def decode(self, spans: Sequence[Span], resumes: Resumption | None) -> Decoded:
        """Draws a token for each span that wants logits. `resumes` is for the first span."""
        started = time.perf_counter()
        rows = self._context.decode(spans)
        seconds = time.perf_counter() - started
        if resumes:
            self._drawing[spans[0].sequence] = self._sampler(resumes)
        drawing = (self._drawing[span.sequence] for span in spans if span.wants_logits)
        return Decoded([list(map(_draw, drawing, rows))], seconds)

    def generate(self, spans: Sequence[Span], most: int) -> Decoded:
        """Go on from each span's one token, until one ends or a short while has passed."""
        deadline = time.perf_counter() + _BURST_SECONDS
        rounds, seconds = self.decode(spans, None)
        with suppress(NoRoom):
            while len(rounds) < most and time.perf_counter() < deadline and not self._is_nudged():
                tokens = [drawn.token for drawn in rounds[-1] if isinstance(drawn, Drawn)]
                if len(tokens) < len(spans) or any(map(self._model.ends_turn, tokens)):
                    break
                spans = [
                    Span(s.sequence, s.start + 1, [t], True)
                    for s, t in zip(spans, tokens, strict=True)
                ]
                more = self.decode(spans, None)
                rounds, seconds = rounds + more.rounds, seconds + more.seconds
        return Decoded(rounds, seconds)

    def fork(self, source: int, target: int, length: int) -> None:
        self._context.fork(source, target, length)

    def drop(self, sequence: int) -> None:
        self._context.drop(sequence)

    # Stored state

    def restore(self, sequence: int, blobs: Sequence[BlobFile], end: int) -> None:
        self._restorer.restore(sequence, blobs, end)

    def is_poisoned(self, blob: BlobFile) -> bool:
        """Whether a blob by itself makes the logits no numbers. It clears the context."""
        try:
            self._restorer.load_alone(0, blob)
            self._context.decode([Span(0, blob.end, [0], True)])
        except NotANumber:
            return True
        except (Unusable, NoRoom, Failed):
            pass
        finally:
            self._context.clear()
        return False

    def capture(self, serial: int, sequence: int, kind: Kind, start: int, end: int) -> int:
        """Keep a blob's state for `write`, and return its size."""
        if kind is Kind.CHUNK:
            self._captures[serial] = self._context.save_chunk(sequence, start, end)
        else:
            self._captures[serial] = self._context.save_checkpoint(sequence)
        self._model.exit_if_changed()  # a GPU has finished its decode only now
        return len(self._captures[serial])

    def write(self, serial: int, fingerprint: Fingerprint, label: Label, path: str) -> None:
        write_blob(path, fingerprint, label, self._captures.pop(serial))

    def release(self, serial: int) -> None:
        del self._captures[serial]

    def save_file(self, sequence: int, tokens: Tokens, path: str) -> None:
        self._context.save_file(sequence, tokens, path)

    def _is_nudged(self) -> bool:
        if nudged := os.pread(self._note, 1, NUDGE_OFFSET) == b"\1":
            os.pwrite(self._note, b"\0", NUDGE_OFFSET)
        return nudged

    def _sampler(self, resumes: Resumption) -> Sampler:
        sampler = Sampler(self._model, resumes.sampling)
        for token in resumes.tokens:
            sampler.accept(token)
        return sampler


def _draw(sampler: Sampler, logits: Logits) -> Drawn | KvfsError:
    try:
        return sampler.sample(logits)
    except KvfsError as error:
        return error
