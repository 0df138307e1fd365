"""The blobs being copied into one chunks directory."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from kvfs.errors import BadBlob, OverQuota, describe
from kvfs.files.node import Access
from kvfs.models.model import Model
from kvfs.models.models import Models
from kvfs.models.prompts import Reading
from kvfs.prefixes.prefix import Prefix
from kvfs.prefixes.view import View
from kvfs.sizes import MIB
from kvfs.store.blob import Bytes
from kvfs.store.incoming import Incoming, misnaming
from kvfs.store.keys import Fingerprint, Label
from kvfs.store.store import Store

_ZEROS = memoryview(bytes(MIB))
_ANOTHER_TEXT = "refused: it is the state of another text"


@dataclass(eq=False)
class Arrival:
    """A file made in a chunks directory. It ends up as a blob, or refused."""

    name: str  # of the blob that it is meant to be
    access: Access
    pid: int  # of its writer, who sees it even if it is refused
    incoming: Incoming | None = None
    size: int = 0
    label: Label | None = None
    refusal: str | None = None
    mtime_ns: int | None = None
    serial: int = field(default_factory=itertools.count().__next__)


class Intake:
    def __init__(
        self, store: Store, models: Models, set_problem: Callable[[str, str | None], None]
    ) -> None:
        self.arrivals: dict[str, Arrival] = {}
        self._store = store
        self._models = models
        self._owners: set[Model] = set()  # of what has arrived
        self._set_problem = set_problem
        self._hold = store.hold()
        self._unchecked: list[Arrival] = []

    @property
    def busy(self) -> bool:
        return any(arrival.incoming for arrival in self.arrivals.values())

    def begin(self, arrival: Arrival) -> None:
        self.abandon(arrival)
        self._hold.touch()
        arrival.incoming = Incoming(self._store, self._models.objection, arrival.name, self._hold)
        arrival.size, arrival.label, arrival.refusal = 0, None, None

    def write(self, arrival: Arrival, offset: int, data: Bytes) -> None:
        with self._refusing(arrival):
            if arrival.incoming is None:
                if not arrival.refusal and offset + len(data) > arrival.size:
                    raise BadBlob(f"too long: more than {arrival.size} bytes")
            elif offset < arrival.size:
                raise BadBlob("written out of order")
            else:
                for start in range(arrival.size, offset, MIB):  # a sparse copy skips zeros
                    arrival.incoming.feed(_ZEROS[: offset - start])
                arrival.incoming.feed(data)
        arrival.size = max(arrival.size, offset + len(data))

    async def drain(self, arrival: Arrival) -> None:
        with self._refusing(arrival):
            if arrival.incoming:
                await arrival.incoming.drain()

    def finish(self, arrival: Arrival) -> None:
        if arrival.incoming is None:
            return
        try:
            head = arrival.incoming.finish()
        except (BadBlob, OSError) as error:
            self.refuse(arrival, describe(error))
        else:
            self.abandon(arrival)
            self.accept(arrival, head.fingerprint, head.label)

    def accept(self, arrival: Arrival, fingerprint: Fingerprint, label: Label) -> None:
        if objection := misnaming(label, arrival.name):
            return self.refuse(arrival, objection)
        arrival.label = label
        self._owners.update(self._models.owners(fingerprint))
        self._hold.add([label.key])
        self._unchecked.append(arrival)
        return self._set_problem(f"chunks/{arrival.name}", None)

    def refuse(self, arrival: Arrival, cause: str) -> None:
        self.abandon(arrival)
        if arrival.label:
            self._hold.drop([arrival.label.key])
        arrival.label, arrival.refusal = None, cause
        self._store.counts.corrupt_chunks += 1
        self._set_problem(f"chunks/{arrival.name}", f"refused: {cause}")

    def remove(self, name: str) -> None:
        arrival = self.arrivals.pop(name)
        self.abandon(arrival)
        if arrival.label:
            self._hold.drop([arrival.label.key])
            arrival.label = None

    async def hand_over(self, prefix: Prefix) -> None:
        """Give the prefix what has arrived, now that its tokens can say what belongs."""
        views = [prefix.view_for(model) for model in self._owners]
        chains = {v: r.chain for v in views if isinstance(r := await v.read(), Reading)}
        if prefix.gone or not chains:
            return
        unchecked, self._unchecked = self._unchecked, []
        labels: dict[View, list[Label]] = {view: [] for view in chains}
        for arrival in unchecked:
            if (label := arrival.label) is None:
                continue
            takers = [view for view, chain in chains.items() if chain.contains(label)]
            self._set_problem(f"chunks/{arrival.name}", None if takers else _ANOTHER_TEXT)
            if not takers:
                self._unchecked.append(arrival)  # the copy may yet bring another source
            for view in takers:
                labels[view].append(label)
        for view in chains:
            view.adopt(labels[view])

    def abandon(self, arrival: Arrival) -> None:
        if arrival.incoming:
            incoming, arrival.incoming = arrival.incoming, None
            incoming.close()

    def close(self) -> None:
        for arrival in self.arrivals.values():
            self.abandon(arrival)
        self._hold.release()

    @contextmanager
    def _refusing(self, arrival: Arrival) -> Iterator[None]:
        """A bad blob is noted and the copy goes on. Only lack of room is the copier's error."""
        try:
            yield
        except (BadBlob, OverQuota, OSError) as error:
            self.refuse(arrival, describe(error))
            if not isinstance(error, BadBlob):
                raise
