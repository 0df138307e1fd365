"""What the daemon can ask of the engine's process.

`write` and `release` come on a thread of their own, and everything else on the main one.
"""

import os
import time
from collections.abc import Sequence

from kvfs.engine.costs import Costs
from kvfs.engine.messages import (
    NUDGE_OFFSET,
    Decoded,
    Drew,
    NoRoom,
    NotANumber,
    Resumption,
    Span,
    Unusable,
)
from kvfs.engine.native.context import Context, Logits
from kvfs.engine.native.generating import Writer, generate
from kvfs.engine.native.ggml import device_names, free_gpu_bytes, tensor_sizes
from kvfs.engine.native.model import Model
from kvfs.engine.native.probe import probe
from kvfs.engine.native.restoring import Restorer
from kvfs.engine.native.scoring import Scorer
from kvfs.engine.native.timing import measure
from kvfs.engine.offload import Survey
from kvfs.engine.settings import Layout, Mode, Settings
from kvfs.engine.weights import model_files
from kvfs.errors import Failed
from kvfs.store.blob import write_blob
from kvfs.store.disk import BlobFile, Disk
from kvfs.store.keys import Fingerprint, Kind, Label
from kvfs.tokens import Tokens


class Worker:
    def __init__(self, note: int) -> None:
        self._note = note
        self._captures: dict[int, memoryview] = {}
        self._answering: dict[int, Writer | Scorer] = {}  # by sequence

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

    def open(self, layout: Layout) -> list[str] | None:
        """Returns the devices that its steps' costs depend on, if it has any use for those."""
        settings, parallel = self._model.settings, self._model.settings.parallel
        assert settings.ctx_size is not None
        self._size = settings.ctx_size
        self._context = Context(
            self._model, layout.mode, self._size, parallel, layout.snapshots(parallel)
        )
        self._restorer = Restorer(self._context, self._disk, self._note)
        return device_names() if self._context.most_back else None

    def adopt(self, costs: Costs | None) -> Costs:
        """Measures them if they are not known."""
        costs = costs or measure(self._context, self._size, self._model.vocabulary_size)
        self._context.adopt(costs)
        return costs

    # Computing

    def decode(self, spans: Sequence[Span], resumes: Sequence[Resumption]) -> Decoded:
        """Read parts of prompts. Each that wants logits is the last, and begins its answer."""
        started = time.perf_counter()
        rows = self._context.decode(spans)
        seconds = time.perf_counter() - started
        ends = [span for span in spans if span.rows]
        return Decoded([*map(self._begin, ends, resumes, rows)], seconds)

    def generate(self, sequences: Sequence[int], one_step: bool) -> Decoded:
        """Labels are short, so they go first."""
        answers = [self._answering[sequence] for sequence in sequences]
        started = time.perf_counter()
        if scorer := next((answer for answer in answers if isinstance(answer, Scorer)), None):
            scorer.step()
            return Decoded([answer.report() for answer in answers], time.perf_counter() - started)
        writers = [answer for answer in answers if isinstance(answer, Writer)]
        return generate(self._context, writers, lambda: not (one_step or self._is_nudged()))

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
            self._context.decode([Span(0, blob.end, [0], 1)])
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

    def _begin(self, span: Span, resumes: Resumption, logits: Logits) -> Drew:
        answer: Writer | Scorer
        if labels := resumes.sampling.choices:
            answer = Scorer(self._context, span, labels, logits)
        else:
            (answer := Writer(self._model, self._context, span.sequence, resumes)).draw([logits])
        self._answering[span.sequence] = answer
        return answer.report()

    def _is_nudged(self) -> bool:
        if nudged := os.pread(self._note, 1, NUDGE_OFFSET) == b"\1":
            os.pwrite(self._note, b"\0", NUDGE_OFFSET)
        return nudged
