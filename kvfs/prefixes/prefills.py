"""Computing what views lack. Each has at most one prefill, which any number may wait for."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import trio

from kvfs.bell import Bell
from kvfs.errors import KvfsError, Stopped, describe
from kvfs.files.tree import Tree
from kvfs.models.prompts import Reading
from kvfs.prefixes.log import Log
from kvfs.prefixes.prefix import Prefix
from kvfs.prefixes.view import View
from kvfs.runner.job import Job, Usage
from kvfs.tasks import Tasks

_SLOWEST_READER_SECONDS = 1


@dataclass(eq=False)
class Prefill:
    strict: bool = True
    # Nobody has to wait for it, so it goes on when those who do are interrupted.
    unattended: bool = False
    # It only tidies up once a reply has left, whose last checkpoint is then in `marks`.
    reply_left: trio.Event | None = None
    marks: Sequence[int] = ()
    # Whether it is a request of its own in the hit rate, or a part of another.
    counted: bool = True

    started: float = field(default_factory=time.monotonic)
    preparing: trio.CancelScope = field(default_factory=trio.CancelScope)
    job: Job | None = None
    waiters: int = 0
    stopped: bool = False
    error: Exception | None = None
    done: trio.Event = field(default_factory=trio.Event)

    @classmethod
    def after_reply(cls, left: trio.Event, marks: Sequence[int] = ()) -> "Prefill":
        return cls(strict=False, unattended=True, reply_left=left, marks=marks, counted=False)

    @property
    def patient(self) -> bool:
        return self.reply_left is not None

    def stop(self) -> None:
        self.stopped = True
        self.preparing.cancel()
        if self.job:
            self.job.cancel()


class Prefills:
    def __init__(self, tree: Tree, tasks: Tasks, log: Log, ended: Callable[[View], object]) -> None:
        self._log = log
        self.settled = Bell()  # rung whenever one ends
        self._tree, self._tasks, self._ended = tree, tasks, ended
        self._running: dict[View, Prefill] = {}

    def get(self, view: View) -> Prefill | None:
        return self._running.get(view)

    def of(self, prefix: Prefix) -> list[Prefill]:
        """For any model."""
        return [*filter(None, map(self.get, prefix.views.values()))]

    def start(self, view: View, prefill: Prefill) -> Prefill:
        """Start a prefill, unless one of the same text is running."""
        if (earlier := self.get(view)) and not earlier.stopped:
            earlier.unattended |= prefill.unattended
            return earlier
        self._running[view] = prefill
        self._tasks.spawn(self._run, view, prefill, earlier)
        return prefill

    def start_soon(self, view: View, *, unattended: bool) -> None:
        if not self._tasks.stopping:
            self.start(view, Prefill(unattended=unattended))

    async def fill(self, view: View, *, strict: bool = True, counted: bool = True) -> Usage:
        """Prefill and wait. If cancelled, this stops work that nobody else wants."""
        while view.prefix.has_source and not self._tasks.stopping:
            prefill = self.start(view, Prefill(strict, counted=counted))
            prefill.waiters += 1
            try:
                await prefill.done.wait()
            finally:
                prefill.waiters -= 1
                if not (prefill.done.is_set() or prefill.waiters or prefill.unattended):
                    prefill.stop()
            if not prefill.stopped:
                if prefill.error:
                    raise prefill.error
                assert prefill.job is not None
                return prefill.job.usage
        raise Stopped("the source was removed, or kvfs is stopping")

    def stop(self, prefix: Prefix) -> None:
        for prefill in self.of(prefix):
            prefill.stop()

    def stop_outdated(self, prefix: Prefix) -> None:
        for view in prefix.views.values():
            if (prefill := self.get(view)) and not view.measured:
                prefill.stop()

    def stop_all(self) -> None:
        """Except those that store a finished reply."""
        for prefill in self._running.values():
            if not prefill.patient:
                prefill.stop()

    async def _run(self, view: View, prefill: Prefill, earlier: Prefill | None) -> None:
        try:
            if prefill.reply_left is not None:  # until then it would take the interpreter
                with trio.move_on_after(_SLOWEST_READER_SECONDS):
                    await prefill.reply_left.wait()
            if earlier:
                await earlier.done.wait()
            if not view.measured:  # it may have been appended to under another model
                view.prefix.keep_old_text()
            reading = await view.read()
            if isinstance(reading, Reading) and not (view.model.is_probed or view.ready):
                with prefill.preparing:
                    await view.model.prepare()
                reading = await view.read()
            if isinstance(reading, KvfsError):
                raise reading
            if not prefill.stopped:
                await _compute(view, prefill, reading)
        except Exception as error:
            prefill.error = error
            if not prefill.stopped:
                view.record.error = describe(error)
            if not isinstance(error, KvfsError | OSError):
                raise
        finally:
            view.prefix.save()
            kind = "idle" if prefill.patient else "prefill"
            fault = prefill.error or (None if prefill.job else Stopped())
            self._log.add(kind, view.prefix.directory, None, view.model.name, prefill.job, fault)
            if not prefill.patient:
                await self._tree.try_commit()
            if self.get(view) is prefill:
                del self._running[view]
            self._ended(view)
            prefill.done.set()
            self.settled.ring()


async def _compute(view: View, prefill: Prefill, reading: Reading) -> None:
    record, request = view.record, view.stake_out(reading)
    request = replace(
        request,
        strict=prefill.strict,
        patient=prefill.patient,
        counted=prefill.counted,
        marks=[*request.marks, *prefill.marks],
    )
    record.error, prefill.job = None, view.model.runner.submit(request)
    try:
        await prefill.job.wait()
    finally:
        if not prefill.patient and record.source == view.prefix.extent:
            view.record_use(prefill.job.usage)
    record.was_ready = view.ready
