"""Recognising the conversation that a request continues. HTTP itself does not say."""

from collections.abc import Callable, Collection
from weakref import WeakKeyDictionary, WeakValueDictionary

import xxhash

from kvfs.conversations.exchanges import Exchange, Sent, has_reply_at
from kvfs.prefixes.prefix import Prefix
from kvfs.prefixes.record import Cues, Extent, Thread

_Index = WeakValueDictionary[Extent, Prefix]


class Threads:
    """The prefixes that requests have left, by their transcripts.

    An entry can be out of date, so whatever is found is checked against the prefix's own record.
    """

    def __init__(self, open_to: Callable[[Prefix], bool]) -> None:
        """`open_to` says whether a request may go on in a prefix now."""
        self._open_to = open_to
        # One for each half of a thread.
        self._indexes = [_Index() for _ in Thread._fields]
        self._cues = WeakKeyDictionary[Prefix, Cues]()  # the latest last

    def enter(self, prefix: Prefix) -> None:
        for index, extent in self._entries(prefix):
            index[extent] = prefix
        self._cues.pop(prefix, None)
        if cues := cues_of(prefix):
            self._cues[prefix] = cues

    def forget(self, prefix: Prefix) -> None:
        """Call before a conversation's source is rewritten."""
        for index, extent in self._entries(prefix):
            if index.get(extent) is prefix:
                del index[extent]

    def record(self, prefix: Prefix, thread: Thread) -> None:
        prefix.view.record.thread = thread
        prefix.save()
        self.enter(prefix)

    def latest(self, matches: Callable[[Cues], bool]) -> Prefix | None:
        found = [prefix for prefix, cues in self._cues.items() if matches(cues)]
        held = (p for p in reversed(found) if cues_of(p) is self._cues[p])
        return next(filter(self._open_to, held), None)

    def continued_by(self, sent: Sent) -> Prefix | None:
        starts = _extents(sent.transcript, sent.ends)
        threads = self._threads(starts, sent.transcript)
        return max(threads, key=lambda prefix: _shared(threads[prefix], starts), default=None)

    def find(self, exchange: Exchange) -> tuple[Prefix | None, Thread | None]:
        """The conversation that an exchange continues, if any, and its thread afterwards.

        There is no thread if the exchange adds nothing to one that exists.
        """
        starts = _extents(exchange.transcript, self._sizes(exchange))
        asked, said = starts[exchange.asked], starts[len(exchange.transcript)]
        if (prefix := self._followed(exchange)) is not None:
            return prefix, Thread(asked, said)
        threads = self._threads(starts, exchange.transcript)
        threads = {p: thread for p, thread in threads.items() if exchange.keeps(cues_of(p))}
        repeats = [prefix for prefix, thread in threads.items() if thread.asked == asked]

        def continued(thread: Thread) -> int:
            return _shared(thread._replace(asked=None) if thread.asked == asked else thread, starts)

        best = max(threads, key=lambda prefix: continued(threads[prefix]), default=None)
        if best is not None and threads[best].said == said:
            return best, threads[best]
        if repeats and said == asked:
            return None, None
        # Where a turn was regenerated, only the exact reply can tell the branches apart.
        rivals = [prefix for prefix in repeats if prefix is not best]
        for prefix in rivals:
            self.record(prefix, threads[prefix]._replace(asked=None))
        follows = best is not None and continued(threads[best])
        return best if follows else None, Thread(None if rivals else asked, said)

    def _followed(self, exchange: Exchange) -> Prefix | None:
        """The conversation whose last reply it names, whatever its instructions are now."""

        def ends_with_it(cues: Cues) -> bool:
            count = cues.replies.get(exchange.follows or "")
            return count is not None and count == max(cues.replies.values())

        prefix = self.latest(ends_with_it) if exchange.follows else None
        return prefix if prefix and exchange.keeps(cues_of(prefix)) else None

    def _threads(self, starts: dict[int, Extent], transcript: bytes) -> dict[Prefix, Thread]:
        found = (index.get(start) for index in self._indexes for start in starts.values())
        return {
            prefix: thread
            for prefix in filter(None, found)
            if (thread := prefix.view.record.thread)
            and (shared := _shared(thread, starts))
            and (shared == thread.said.size or has_reply_at(transcript, shared))
            and self._open_to(prefix)
        }

    def _entries(self, prefix: Prefix) -> list[tuple[_Index, Extent]]:
        halves = zip(self._indexes, prefix.view.record.thread or (), strict=False)
        return [(index, extent) for index, extent in halves if extent]

    def _sizes(self, exchange: Exchange) -> Collection[int]:
        """The beginnings that are worth looking up. Plain text has one for every byte."""
        if len(exchange.ends) <= sum(map(len, self._indexes)):
            return exchange.ends
        known = {extent.size for index in self._indexes for extent in index}
        return {exchange.asked, len(exchange.transcript), *(n for n in known if n in exchange.ends)}


def cues_of(prefix: Prefix | None) -> Cues | None:
    """They hold for its text, whichever model or template has read that."""
    return next(filter(None, (record.cues for record in prefix.records)), None) if prefix else None


def _shared(thread: Thread, starts: dict[int, Extent]) -> int:
    """Some clients send a reply back changed, so that only what was asked still matches."""
    halves = thread.said, thread.asked
    return next((half.size for half in halves if half and starts.get(half.size) == half), 0)


def _extents(data: bytes, sizes: Collection[int]) -> dict[int, Extent]:
    """The extent of each of several beginnings, in one pass."""
    found, running, done = {}, xxhash.xxh3_128(), 0
    for size in sorted(sizes):
        running.update(memoryview(data)[done:size])
        found[size], done = Extent(size, running.digest()), size
    return found
