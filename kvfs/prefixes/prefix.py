"""A directory with a source: its tokens, and its claim on stored state."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import trio
from cachetools import LRUCache

from kvfs.errors import BadInput, KvfsError, Stopped, TooLong, describe
from kvfs.files.database import digest
from kvfs.files.node import Node
from kvfs.files.tree import Tree
from kvfs.models.model import Model
from kvfs.models.prompts import Clock, Reading
from kvfs.names import AUTO, PIN, PROMPT
from kvfs.prefixes.record import Extent, Record, pack_records, unpack_records
from kvfs.runner.claim import Claim
from kvfs.runner.job import Request, Usage
from kvfs.store.index import Blob
from kvfs.store.keys import Kind, Label
from kvfs.store.store import Loss, Store
from kvfs.tokens import Tokens, unpack_tokens


class View(NamedTuple):
    """A source as one model reads it."""

    record: Record
    claim: Claim


_readings: LRUCache["Prefix", Reading] = LRUCache(32)


class Prefix:
    def __init__(self, source: Node, note: bytes, tree: Tree, store: Store, model: Model) -> None:
        assert source.parent is not None
        self.directory, self.source, self.model = source.parent, source, model
        self.gone = False
        self.record: Record
        self.claim: Claim
        self._tree, self._store = tree, store
        self._views = {
            name: View(record, Claim(store, stake, self))
            for name, (record, stake) in unpack_records(note).items()
        }
        # The last text's state, which the next text is likely to need.
        self._outgoing = store.hold()
        self._clock: Clock | None = None  # which lasts only while it is referred to
        self._reading = trio.Lock()
        self._take_view()
        self._mark_losses()
        if sum(record.drop_quoted_ask() for record in self.records):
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
        record, held, index = self.record, self.claim.keys, self._store.index
        usable = self.measured and record.error is None
        return usable and all(key in held and key in index for key in record.required)

    @property
    def has_source(self) -> bool:
        return not self.gone and self.directory.children.get(self._name) is self.source

    @property
    def in_auto(self) -> bool:
        return self.directory.path.startswith(f"{AUTO}/")

    @property
    def is_being_edited(self) -> bool:
        return bool(self._tree.open[self.source].writable)

    @property
    def records(self) -> list[Record]:
        """This model's and those of the others that have read the source."""
        return [view.record for view in self._views.values()]

    @property
    def has_own_chunk(self) -> bool:
        """For any model."""
        blobs = (
            self._store.index.get(key) for view in self._views.values() for key in view.claim.keys
        )
        return any(blob and blob.label.kind is Kind.CHUNK and self.owns(blob) for blob in blobs)

    def blobs(self) -> list[Blob]:
        blobs = filter(None, map(self._store.index.get, self.claim.keys))
        return sorted(blobs, key=lambda blob: (blob.label.kind is not Kind.CHUNK, blob.label.end))

    def blob(self, name: str) -> Blob | None:
        """The blob that chunks/ lists under a name."""
        number, held, required = name.partition(".")[0], self.claim.keys, self.record.required
        if name.endswith(Kind.CHUNK) and number.isdecimal():
            keys = held & set(required[int(number) : int(number) + 1])
        else:
            keys = held - set(required[:-1])
        blobs = filter(None, map(self._store.index.get, keys))
        return next((blob for blob in blobs if blob.label.name == name), None)

    def owns(self, blob: Blob) -> bool:
        """Whether no other prefix holds a blob."""
        return all(hold.owner in (self, None) for hold in self._store.ledger.holders[blob.key])

    # Changes

    def rewritten(self, source: Node) -> None:
        """The source has other text now, or is another file."""
        self.keep_old_text()
        _readings.pop(self, None)
        self.source = source
        self._take_view()

    def keep_old_text(self) -> None:
        self._outgoing.add(self.claim.keys)
        self._outgoing.touch()

    def forget_old_text(self) -> None:
        """Call when the source is at rest. Other models keep their state only after an append."""
        self._outgoing.release()
        for name, view in list(self._views.items()):
            if view.record is not self.record and not self._begins_with(view.record.source):
                self._views.pop(name).claim.release()
                self.save()

    def repin(self) -> None:
        for view in self._views.values():
            view.claim.pin(PIN in self.directory.children and view.claim is self.claim)

    def adopt(self, labels: Iterable[Label]) -> None:
        """Hold copied blobs of its own text, if they are of use."""
        required = set(self.record.required)
        self.claim.add(b.key for b in labels if b.kind is Kind.CHECKPOINT or b.key in required)
        self.claim.touch()

    def prune(self, blob: Blob) -> None:
        self.claim.drop([blob.key])
        if blob.key not in self._store.index:
            self._store.losses[blob.key] = Loss.REMOVAL

    def record_use(self, usage: Usage) -> None:
        """Of the latest prefill, ask or request."""
        self.record.last = usage.as_json()
        self.save()

    def share(self) -> None:
        keys = [blob.key for blob in self.blobs()] if self.model.has_remote else []
        self.model.share(keys, self.source.readers, in_auto=self.in_auto)

    def save(self) -> None:
        if not self.gone:  # or it would blank the note of its successor
            self._tree.annotate(self.directory, self._packed)

    def discard(self) -> None:
        _readings.pop(self, None)
        self._outgoing.release()
        for view in self._views.values():
            view.claim.release()
        self._views.clear()
        self.save()
        self.gone = True

    # Reading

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
                if record is self.record and extent == self.extent and self.has_source:
                    break
        if isinstance(reading, Reading):
            _readings[self] = reading
        if not self.measured:
            self._take_in(reading)
        return reading

    def stake_out(self, reading: Reading) -> Request:
        """Hold all of a reading's state, stored or not. Returns the request that completes it."""
        request = Request(reading.chain, self.claim, margin=reading.margin, marks=reading.marks)
        self.model.runner.stake_out(request)
        return request

    async def _tokenized(self) -> Reading | KvfsError:
        if known := _readings.get(self):
            return known
        try:
            if self.record.ids is not None:
                return self.model.prompts.exactly(unpack_tokens(self.record.ids))
            name, data = self._name, await self._tree.fetch(self.source)
            return await self.model.prompt(lambda prompts: prompts.source(name, data))
        except (BadInput, TooLong) as error:
            return error

    def _take_in(self, reading: Reading | KvfsError) -> None:
        record = self.record
        record.source, record.was_ready = self.extent, False
        if isinstance(reading, KvfsError):
            record.error, record.required = describe(reading), []
            record.tokens = record.tokens_file_size = 0
            self.claim.drop(self.claim.keys)
        else:
            required = self.model.runner.required(self.stake_out(reading))
            record.error, record.required, self._clock = None, list(required), reading.clock
            record.clock = (self._clock.opening, self._clock.time) if self._clock else None
            record.tokens = len(reading.chain)
            record.tokens_file_size = _listing_size(reading.chain.tokens)
        self.save()

    def _take_view(self) -> None:
        self._name = self.source.name
        name = self.model.view(None if self._name == PROMPT else self._name)
        if name not in self._views:
            self._views[name] = View(Record(), Claim(self._store, owner=self))
        self.record, self.claim = record, claim = self._views[name]
        if not self.measured:
            record.error = record.last = record.ids = record.thread = None
        claim.changed = self.save
        self._clock = self.model.prompts.clock(*record.clock) if record.clock else None
        self.repin()

    def _packed(self) -> bytes:
        return pack_records(
            {name: (view.record, view.claim.stake) for name, view in self._views.items()}
        )

    def _mark_losses(self) -> None:
        """What a once complete prefix lacks at the start was evicted during an earlier mount."""
        for key in self.record.required if self.record.was_ready else ():
            if key not in self._store.index:
                loss = Loss.EVICTION if key in self.claim.keys else Loss.REMOVAL
                self._store.losses.setdefault(key, loss)

    def _begins_with(self, extent: Extent | None) -> bool:
        if extent is None or extent == self.extent:
            return extent is not None
        try:
            return digest(self._tree.read(self.source)[: extent.size]) == extent.digest
        except OSError:
            return False  # state can be recomputed, and erased text must not stay


def _listing_size(tokens: Tokens) -> int:
    """The size of the ids written one to a line."""
    extra_digits = np.searchsorted(10 ** np.arange(1, 10), tokens, side="right")
    return int(extra_digits.sum()) + 2 * len(tokens)
