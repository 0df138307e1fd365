"""A model with its context, in a child process that is started again when it dies."""

import itertools
import json
from collections.abc import Callable, MutableMapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import asdict
from importlib.metadata import version
from typing import TYPE_CHECKING, Any, TypeVar

import trio

from kvfs.engine.child import Child, Died
from kvfs.engine.messages import Facts
from kvfs.engine.settings import Layout, Mode, Settings, sequence_count
from kvfs.engine.vocabulary import Helper, Vocabulary
from kvfs.engine.weights import Weights
from kvfs.errors import CannotStart, Failed, describe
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
    def __init__(self, settings: Settings, disk: Disk, memo: MutableMapping[str, Any]) -> None:
        """`memo` keeps what is slow to find out between mounts: hashes and the probe's verdicts."""
        self.settings = settings
        self.starts = 0
        self._disk = disk
        self._weights = Weights(settings.model, memo)
        self._thread = ThreadPoolExecutor(1, "engine")
        with ExitStack() as resources:
            helpers = [Helper(role, self._weights) for role in ("tokenizer", "grammars")]
            for helper in helpers:
                resources.callback(helper.close)
            helpers[0].start()
            self._spawn()
            resources.callback(lambda: self._child.close())
            vocabulary = self._thread.submit(Vocabulary, *helpers)
            resources.callback(self._thread.shutdown)
            try:
                self.model = self._load()
                shape = {
                    "weights": self._weights.hash,
                    "llama.cpp": f"llama-cpp-python {version('llama-cpp-python')}",
                    **self.model.state_settings,
                }
                if (probed := json.dumps(shape)) not in memo:
                    memo[probed] = asdict(self._probe())
                self.layout = Layout(**memo[probed] | {"mode": Mode(memo[probed]["mode"])})
                self.worker.open(self.layout.mode)
                self.vocabulary = vocabulary.result()
            except Failed as error:
                raise CannotStart(f"cannot run {settings.model} ({describe(error)})") from None
            self.fingerprint = Fingerprint.of(shape | {"mode": self.layout.mode})
            self.sequences = sequence_count(self.layout.mode, settings.parallel)
            self.close = resources.pop_all().close

    @property
    def pid(self) -> int | None:
        return self._child.pid if self.is_alive else None

    @property
    def is_alive(self) -> bool:
        return self._child.is_alive

    async def run(self, work: Callable[..., Result], *arguments: Any) -> Result:
        """Run a function on the one thread that may call `worker`. It cannot be cancelled."""
        done, token = trio.Event(), trio.lowlevel.current_trio_token()
        future = self._thread.submit(work, *arguments)
        future.add_done_callback(lambda _: token.run_sync_soon(done.set))
        with trio.CancelScope(shield=True):
            await done.wait()
        return future.result()

    async def until_dead(self) -> None:
        await trio.lowlevel.wait_readable(self._child.lifeline)

    def nudge(self) -> None:
        """Cut a run of generated tokens short."""
        self._child.nudge()

    def capture(self, sequence: int, label: Label) -> Capture:
        return Capture(self._child, sequence, self.fingerprint, label)

    def restart(self) -> None:
        """Leaves an empty context, or else no child."""
        self._child.close()
        self._weights.verify()
        try:
            self._spawn()
            self._load()
            self.worker.open(self.layout.mode)
        except BaseException:
            self._child.close()
            raise

    def _spawn(self) -> None:
        self._child = Child("engine", 2, computes=True)
        self.worker: Worker = self._child.line(_WORK)
        self.starts += 1

    def _load(self) -> Facts:
        facts = self.worker.load(self.settings, self._disk)
        self._weights.verify()  # from here on, the child watches them
        return facts

    def _probe(self) -> Layout:
        """Cutting state into chunks aborts llama.cpp on some kinds of memory."""
        try:
            layout = self.worker.probe(Mode.CHECKPOINTS)
        except Died as death:
            if not death.crashed:
                raise  # which is no verdict on the model
            layout = None
            self._child.close()
            self._spawn()
            self._load()
        if layout := layout or self.worker.probe(Mode.WHOLE):
            return layout
        raise Failed("llama.cpp does not restore its state: choose another model")
