"""A directory with a source: its tokens, its claim on stored state, and its prefills."""

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field

import numpy as np
import trio

from kvfs.bell import Bell
from kvfs.errors import BadInput, KvfsError, Stopped, TooLong, describe
from kvfs.files.database import digest
from kvfs.files.tree import Node
from kvfs.prefixes.names import AUTO, PIN, PROMPT
from kvfs.prefixes.prompts import Reading
from kvfs.prefixes.record import Extent, Record, pack_records, unpack_records
from kvfs.prefixes.services import Services
from kvfs.runner.claim import Claim
from kvfs.runner.job import Job, Report
from kvfs.store.holds import Grip
from kvfs.store.index import Blob
from kvfs.store.keys import Kind
from kvfs.store.store import Loss
from kvfs.tokens import Tokens, unpack_tokens

# The time for a reply to leave. Tidying up after it would take the interpreter and the cores.
_REPLY_SECONDS = 0.003


@dataclass(eq=False)
class Prefill:
    strict: bool = True
    # Nobody has to wait for it, so it goes on when those who do are interrupted.
    unattended: bool = False
    # It only tidies up after an HTTP request, whose last checkpoint is then in `marks`.
    patient: bool = False
    marks: Sequence[int] = ()
    # Whether it is a request of its own in the hit rate, or a part of another.
    counted: bool = True

    started: float = field(default_factory=time.monotonic)
    job: Job | None = None
    waiters: int = 0
    stopped: bool = False
    error: Exception | None = None
    done: trio.Event = field(default_factory=trio.Event)

    def stop(self) -> None:
        self.stopped = True
        if self.job:
            self.job.cancel()


class Prefix:
    def __init__(
        self,
        services: Services,
        directory: Node,
        source: Node,
        note: bytes,
        rest: Callable[[], object],
    ) -> None:
        """`rest` is called after each prefill."""
        self._rest = rest
        self.directory = directory
        self.source = source
        self.prefill: Prefill | None = None
        self.settled = Bell()
        self.gone = False
        self._services = services
        self._records = unpack_records(note, services.store, self)
        # The last text's state, which the next text is likely to need.
        self._outgoing = services.store.hold()
        self._reading = trio.Lock()
        self._take_view()
        self._mark_losses()
        if sum(record.drop_quoted_ask() for record in self._records.values()):
            self.save()

    # What it is now

    @property
    def extent(self) -> Extent:
        return Extent(self.source.size, self.source.digest)

    @property
    def measured(self) -> bool:
        return self.record.source == self.extent

    @property
    def ready(self) -> bool:
        record, index = self.record, self._services.store.index
        held = record.claim.hold.keys
        usable = self.measured and record.error is None
        return usable and all(key in held and key in index for key in record.required)

    @property
    def has_source(self) -> bool:
        return not self.gone and self.directory.children.get(self._name) is self.source

    @property
    def in_auto(self) -> bool:
        return self.directory.path.startswith(f"{AUTO}/")

    @property
    def records(self) -> list[Record]:
        """This model's and those of the others that have read the source."""
        return list(self._records.values())

    def blobs(self, record: Record | None = None) -> list[Blob]:
        index, keys = self._services.store.index, (record or self.record).claim.hold.keys
        blobs = filter(None, map(index.get, keys))
        return sorted(blobs, key=lambda blob: (blob.label.kind is not Kind.CHUNK, blob.label.end))

    def blob(self, name: str) -> Blob | None:
        """The blob that chunks/ lists under a name."""
        index, record = self._services.store.index, self.record
        number, held = name.partition(".")[0], record.claim.hold.keys
        if name.endswith(Kind.CHUNK) and number.isdecimal():
            keys = held & set(record.required[int(number) : int(number) + 1])
        else:
            keys = held - set(record.required[:-1])
        return next((b for b in filter(None, map(index.get, keys)) if b.label.name == name), None)

    def owns(self, blob: Blob) -> bool:
        """Whether no other prefix holds a blob."""
        holders = self._services.store.ledger.holders[blob.key]
        return all(hold.owner in (self, None) for hold in holders)

    # Changes

    def rewritten(self, source: Node) -> None:
        """The source has other text now, or is another file."""
        self._outgoing.add(self.record.claim.hold.keys)
        self._outgoing.touch()
        self._services.readings.pop(self, None)
        self.source = source
        self._take_view()
        if self.prefill and not self.measured:
            self.prefill.stop()

    def forget_old_text(self) -> None:
        """Call when the source is at rest. Other models keep their state only after an append."""
        self._outgoing.release()
        for view, record in list(self._records.items()):
            if record is not self.record and not self._begins_with(record.source):
                self._records.pop(view).claim.release()
                self.save()

    def repin(self) -> None:
        pinned = PIN in self.directory.children
        for record in self._records.values():
            record.claim.hold.regrip(
                Grip.PINNED if pinned and record is self.record else Grip.LOOSE
            )

    def prune(self, blob: Blob) -> None:
        self.record.claim.hold.drop([blob.key])
        if blob.key not in self._services.store.index:
            self._services.store.losses[blob.key] = Loss.REMOVAL
        self.save()

    def note(self, report: Report) -> None:
        """Record the latest prefill or ask."""
        self.record.last = asdict(report)
        self.save()

    def share(self) -> None:
        services = self._services
        if services.remote and (services.share_auto or not self.in_auto):
            services.remote.share([blob.key for blob in self.blobs()], self.source.readers)

    def save(self) -> None:
        self._services.tree.annotate(self.directory, lambda: pack_records(self._records))

    def discard(self) -> None:
        self.gone = True
        if self.prefill:
            self.prefill.stop()
        self._services.readings.pop(self, None)
        self._outgoing.release()
        for record in self._records.values():
            record.claim.release()
        self._records.clear()
        self.save()
        self.settled.ring()

    # Reading and prefilling

    async def measure(self) -> None:
        """Bring the record up to date with the source. A bad source leaves its error there."""
        if not self.measured:
            await self.read()

    async def read(self) -> Reading | KvfsError:
        async with self._reading:
            while True:
                if not self.has_source:
                    return Stopped("the source was removed")
                record, extent = self.record, self.extent
                reading = await self._tokenized()
                if record is self.record and extent == self.extent:
                    break
        if isinstance(reading, Reading):
            self._services.readings[self] = reading
        if not self.measured and not self.gone:
            self._take_in(reading)
        return reading

    def claim(self, reading: Reading) -> Job:
        """Hold all of a reading's state, stored or not. Returns the job that completes it."""
        job = Job(reading.chain, self.record.claim, margin=reading.margin, marks=reading.marks)
        self._services.runner.claim(job)
        return job

    def start(self, prefill: Prefill) -> Prefill:
        """Start a prefill, unless one of the same text is running."""
        if self.prefill and not self.prefill.stopped:
            self.prefill.unattended |= prefill.unattended
            return self.prefill
        earlier, self.prefill = self.prefill, prefill
        self._services.spawn(self._run, prefill, earlier)
        return prefill

    async def fill(self, *, strict: bool = True, counted: bool = True) -> Report:
        """Prefill and wait. If cancelled, this stops work that nobody else wants."""
        while self.has_source and not self._services.stopping:
            prefill = self.start(Prefill(strict, counted=counted))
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
                return prefill.job.report
        raise Stopped("the source was removed, or kvfs is stopping")

    async def _run(self, prefill: Prefill, earlier: Prefill | None) -> None:
        try:
            if prefill.patient:
                await trio.sleep(_REPLY_SECONDS)
            if earlier:
                await earlier.done.wait()
            if not self.measured:  # it may have been appended to under another model
                self._outgoing.add(self.record.claim.hold.keys)
            reading = await self.read()
            if isinstance(reading, KvfsError):
                raise reading
            if not prefill.stopped:
                await self._compute(prefill, reading)
        except Exception as error:
            prefill.error = error
            if not prefill.stopped:
                self.record.error = describe(error)
            if not isinstance(error, KvfsError | OSError):
                raise
        finally:
            if not self.gone:
                self.save()
                self.share()
            if not prefill.patient:
                await self._services.try_commit()
            if self.prefill is prefill:
                self.prefill = None
            self._rest()
            prefill.done.set()
            self.settled.ring()

    async def _compute(self, prefill: Prefill, reading: Reading) -> None:
        runner, record = self._services.runner, self.record
        prefill.job = job = self.claim(reading)
        job.strict, job.patient = prefill.strict, prefill.patient
        job.marks = [*job.marks, *prefill.marks]
        record.error = None
        try:
            await runner.run(job)
        finally:
            runner.counts.reused_tokens += prefill.counted * job.report.reused_tokens
            if not prefill.patient and record.source == self.extent:
                self.note(job.report)
        record.was_ready = self.ready

    async def _tokenized(self) -> Reading | KvfsError:
        services = self._services
        if known := services.readings.get(self):
            return known
        try:
            if self.record.ids is not None:
                return services.prompts.exactly(unpack_tokens(self.record.ids))
            name, data = self._name, services.tree.read(self.source)
            return await trio.to_thread.run_sync(services.prompts.source, name, data)
        except (BadInput, TooLong) as error:
            return error

    def _take_in(self, reading: Reading | KvfsError) -> None:
        record, runner = self.record, self._services.runner
        record.source, record.was_ready = self.extent, False
        if isinstance(reading, KvfsError):
            record.error, record.required = describe(reading), []
            record.tokens = record.tokens_file_size = 0
            record.claim.hold.release()
        else:
            job = self.claim(reading)
            record.error, record.required = None, list(runner.required(job))
            record.tokens, record.clock = len(job.chain), reading.clock
            record.tokens_file_size = _listing_size(job.chain.tokens)
        self.save()

    def _take_view(self) -> None:
        """A view is a model and, for a chat source, a template: all that decides the keys."""
        store, template = self._services.store, self._services.prompts.template
        self._name = self.source.name
        view = store.fingerprint.key.hex()
        if self._name != PROMPT:
            view += f" {self._name} {template.digest if template else ''}"
        if view not in self._records:
            self._records[view] = Record(Claim(store.hold(owner=self)))
        self.record = record = self._records[view]
        if not self.measured:
            record.error = record.last = record.ids = record.thread = None
        self.record.claim.changed = self.save
        if self.record.clock:
            self._services.prompts.clocks.setdefault(*self.record.clock)
        self.repin()

    def _mark_losses(self) -> None:
        """What a once complete prefix lacks at the start was evicted during an earlier mount."""
        store, record = self._services.store, self.record
        if record.was_ready:
            for key in record.required:
                if key not in store.index:
                    held = key in record.claim.hold.keys
                    store.losses.setdefault(key, Loss.EVICTION if held else Loss.REMOVAL)

    def _begins_with(self, extent: Extent | None) -> bool:
        if extent is None or extent == self.extent:
            return extent is not None
        try:
            return digest(self._services.tree.read(self.source)[: extent.size]) == extent.digest
        except OSError:
            return False  # state can be recomputed, and erased text must not stay


def _listing_size(tokens: Tokens) -> int:
    """The size of the ids written one to a line."""
    extra_digits = np.searchsorted(10 ** np.arange(1, 10), tokens, side="right")
    return int(extra_digits.sum()) + 2 * len(tokens)
