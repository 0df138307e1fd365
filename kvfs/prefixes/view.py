"""A prefix as one model reads it: its tokens, and its claim on stored state."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import trio
from cachetools import LRUCache

from kvfs.errors import BadInput, KvfsError, Stopped, TooLong, describe
from kvfs.files.tree import Tree
from kvfs.models.clocks import Clock
from kvfs.models.model import Model
from kvfs.models.prompts import Reading
from kvfs.models.rendering import CHAT_EDITION
from kvfs.names import PROMPT
from kvfs.prefixes.record import Record
from kvfs.runner.claim import Claim
from kvfs.runner.job import Request, Usage
from kvfs.store.index import Blob
from kvfs.store.keys import Kind, Label
from kvfs.store.store import Loss, Store
from kvfs.tokens import Tokens, unpack_tokens

if TYPE_CHECKING:
    from kvfs.prefixes.prefix import Prefix


@dataclass(eq=False)
class Kept:
    """What a prefix keeps under a view's name, whether or not that model is configured."""

    record: Record
    claim: Claim
    clock: Clock | None = None  # which lasts only while it is referred to

    def forget_reading(self) -> None:
        _readings.pop(self, None)


_readings: LRUCache[Kept, Reading] = LRUCache(32)


class View:
    def __init__(self, prefix: "Prefix", model: Model, tree: Tree, store: Store) -> None:
        self.prefix, self.model = prefix, model
        self._tree, self._store = tree, store
        self._reading = trio.Lock()

    # What it is now

    @property
    def record(self) -> Record:
        return self._kept.record

    @property
    def claim(self) -> Claim:
        return self._kept.claim

    @property
    def measured(self) -> bool:
        record, prefix = self.record, self.prefix
        alike = prefix.source_name == PROMPT or record.edition == CHAT_EDITION
        return alike and record.source == prefix.extent

    @property
    def ready(self) -> bool:
        record, held, index = self.record, self.claim.keys, self._store.index
        usable = self.measured and record.error is None
        return usable and all(key in held and key in index for key in record.required)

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

    # Changes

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
        self.prefix.save()

    def stake_out(self, reading: Reading) -> Request:
        """Hold all of a reading's state, stored or not. Returns the request that completes it."""
        chain, margin, marks, opening, _ = reading
        request = Request(chain, self.claim, margin=margin, marks=marks, opening=opening)
        self.model.runner.stake_out(request)
        return request

    # Reading

    async def measure(self) -> None:
        """Bring the record up to date with the source. What prevents that is its error."""
        if not self.measured:
            await self.read()

    async def read(self) -> Reading | KvfsError:
        prefix = self.prefix
        async with self._reading:
            while True:
                if not prefix.has_source:
                    return Stopped("the source was removed")
                kept, extent = self._kept, prefix.extent
                reading = await self._tokenized()
                if prefix.has_source and kept is self._kept and extent == prefix.extent:
                    break
        prefix.repin()  # the model may have been unknown until now
        if isinstance(reading, Reading):
            _readings[kept] = reading
        # A source that was too long for an earlier mount's context may fit now.
        fits_now = isinstance(reading, Reading) and len(reading.chain) != kept.record.tokens
        if fits_now or not self.measured:
            self._take_in(reading)
        return reading

    @property
    def _kept(self) -> Kept:
        """It is another once the model is better known, or the source has another name."""
        return self.prefix.kept(self.model)

    async def _tokenized(self) -> Reading | KvfsError:
        if known := _readings.get(self._kept):
            return known
        try:
            if (ids := self.record.ids) is not None:
                return await self.model.prompt(lambda prompts: prompts.exactly(unpack_tokens(ids)))
            files = {part.name: await self._tree.fetch(part) for part in self.prefix.parts}
            return await self.model.prompt(lambda prompts: prompts.source(files))
        except KvfsError as error:
            return error

    def _take_in(self, reading: Reading | KvfsError) -> None:
        kept, record = self._kept, self.record
        record.error = describe(reading) if isinstance(reading, KvfsError) else None
        if isinstance(reading, Reading):
            record.required = list(self.model.runner.required(self.stake_out(reading)))
            kept.clock = clock = reading.clock
            record.clock = (clock.opening, clock.time) if clock else None
            record.tokens = len(reading.chain)
            record.tokens_file_size = _listing_size(reading.chain.tokens)
        elif isinstance(reading, BadInput | TooLong):
            record.required, record.tokens, record.tokens_file_size = [], 0, 0
            self.claim.drop(self.claim.keys)
        else:
            return  # the model is at fault, which says nothing of this text
        record.source, record.edition, record.was_ready = self.prefix.extent, CHAT_EDITION, False
        self.prefix.save()


def _listing_size(tokens: Tokens) -> int:
    """The size of the ids written one to a line."""
    extra_digits = np.searchsorted(10 ** np.arange(1, 10), tokens, side="right")
    return int(extra_digits.sum()) + 2 * len(tokens)
