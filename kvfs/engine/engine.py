"""A loaded model with its context, in a child process. Unloading it is that child's end."""

import itertools
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import trio

from kvfs.engine.child import Child, Died
from kvfs.engine.cores import usable_cores
from kvfs.engine.offload import Survey, layer_counts, layer_sizes
from kvfs.engine.profile import Profile
from kvfs.engine.settings import ALL_LAYERS, Layout, Mode, sequence_count
from kvfs.engine.vocabulary import Vocabulary
from kvfs.errors import CannotStart, Failed, KvfsError, describe
from kvfs.store.disk import Disk
from kvfs.store.keys import Fingerprint, Label

if TYPE_CHECKING:
    from kvfs.engine.native.worker import Worker

Result = TypeVar("Result")

_WORK, _WRITES = range(2)  # the child's lines, so that writing overlaps with the next decode


class Capture:
    """A blob's state, which stays in the child until it is written or dropped. Calls block."""

    _serials = itertools.count()

    def __init__(self, child: Child, sequence: int, fingerprint: Fingerprint, label: Label) -> None:
        self._writer: Worker = child.line(_WRITES)
        self._head = fingerprint, label
        self._serial = next(self._serials)
        worker: Worker = child.line(_WORK)
        self.size = worker.capture(self._serial, sequence, label.kind, label.start, label.end)
        self.is_held = True

    def write(self, path: str) -> None:
        self.is_held = False
        self._writer.write(self._serial, *self._head, path)

    def drop(self) -> None:
        with suppress(Died):
            self._writer.release(self._serial)


class Engine:
    worker: "Worker"

    def __init__(self, profile: Profile, disk: Disk) -> None:
        """The model must be identified before this is started."""
        self.settings = profile.settings
        self.starts = 0
        self.failure: str | None = None  # why the last start failed
        self.notice: str | None = None  # that not all layers are on the GPU
        self._profile, self._disk = profile, disk
        self._thread = ThreadPoolExecutor(1, "engine")
        self._child: Child | None = None
        self._layers: int | None = None  # on the GPU, once the child has the weights

    @property
    def layout(self) -> Layout:
        return self._profile.layout

    @property
    def fingerprint(self) -> Fingerprint:
        return self._profile.fingerprint

    @property
    def vocabulary(self) -> Vocabulary:
        return self._profile.vocabulary

    @property
    def sequences(self) -> int:
        return sequence_count(self.layout.mode, self.settings.parallel)

    @property
    def pid(self) -> int | None:
        return self._child.pid if self._child and self.is_alive else None

    @property
    def is_alive(self) -> bool:
        return self._child is not None and self._child.is_alive

    async def start(self) -> None:
        """Leaves an empty context, or else no child. Call `stop` if this is cancelled."""
        await trio.to_thread.run_sync(self._start, abandon_on_cancel=True)

    async def stop(self) -> None:
        with trio.CancelScope(shield=True):  # freeing much memory takes a while
            await trio.to_thread.run_sync(self._end)
            await trio.to_thread.run_sync(self._profile.dismiss_helpers)

    async def run(self, work: Callable[..., Result], *arguments: Any) -> Result:
        """Run a function on the one thread that may call `worker`. It cannot be cancelled."""
        done, token = trio.Event(), trio.lowlevel.current_trio_token()
        future = self._thread.submit(work, *arguments)
        future.add_done_callback(lambda _: token.run_sync_soon(done.set))
        with trio.CancelScope(shield=True):
            await done.wait()
        return future.result()

    async def until_dead(self) -> None:
        assert self._child is not None
        await trio.lowlevel.wait_readable(self._child.lifeline)

    def nudge(self) -> None:
        """Cut a run of generated tokens short."""
        if self._child:
            self._child.nudge()

    def capture(self, sequence: int, label: Label) -> Capture:
        assert self._child is not None
        return Capture(self._child, sequence, self.fingerprint, label)

    def _start(self) -> None:
        self.failure = self.notice = None
        try:
            self._end()
            self._profile.weights.verify()
            self._spawn()
            survey = self.worker.survey(self.settings)
            if self._profile.verdict is None:
                self._profile.keep_verdict(self._with_weights(survey, self._probe))
            self._with_weights(survey, self._open)
        except (KvfsError, OSError) as error:
            self.failure = describe(error)
            self._end()
            raise
        if survey and self._layers != (total := len(layer_sizes(survey, self.settings, 0))):
            self.notice = f"{self._layers} of its {total} layers fit the GPU"
            logging.warning("%s: %s", self._profile.name, self.notice)

    def _with_weights(self, survey: Survey | None, work: Callable[[], Result]) -> Result:
        """Do something with as many layers on the GPU as leave it room."""
        settings, named = self.settings, self.settings.n_gpu_layers
        counts = [ALL_LAYERS if named is None else named]
        if survey:
            context = self.layout.context_bytes(self._profile.context_size, settings.parallel)
            counts = layer_counts(survey, settings, context)
        for layers in counts[:-1]:
            try:
                self._load(layers)
                return work()
            except (CannotStart, Died) as error:
                if isinstance(error, Died) and not error.crashed:
                    raise
                self._spawn()
        self._load(counts[-1])
        return work()

    def _load(self, layers: int) -> None:
        if self._layers not in (None, layers):
            self._spawn()
        if self._layers is None:
            size = self._profile.context_size
            self.worker.load(replace(self.settings, n_gpu_layers=layers, ctx_size=size), self._disk)
            self._profile.weights.verify()  # from here on, the child watches them
            self._layers = layers

    def _open(self) -> None:
        if (devices := self.worker.open(self.layout)) is not None:
            settings = self.settings
            setup: list[object] = [*devices, settings.threads or usable_cores(), self._layers]
            snapshots = self.layout.snapshots(settings.parallel)
            setup += settings.overrides, settings.tensor_split, snapshots
            self._profile.keep_costs(setup, self.worker.adopt(self._profile.costs(setup)))

    def _probe(self) -> Layout:
        """Cutting state into chunks aborts llama.cpp on some kinds of memory."""
        try:
            layout = self.worker.probe(Mode.CHECKPOINTS)
        except Died as death:
            if not death.crashed:
                raise  # which is no verdict on the model
            layout, layers = None, self._layers
            assert layers is not None
            self._spawn()
            self._load(layers)
        if layout := layout or self.worker.probe(Mode.WHOLE):
            return layout
        raise Failed(f"llama.cpp does not restore {self.settings.model}'s state: choose another")

    def _spawn(self) -> None:
        self._end()
        self._child, self._layers = Child("engine", 2, computes=True), None
        self.worker = self._child.line(_WORK)
        self.starts += 1

    def _end(self) -> None:
        child, self._child = self._child, None
        if child:
            child.close()
