"""A directory with a source, and what is kept of it for each model that has read it."""

from kvfs.errors import BadInput, describe
from kvfs.files.database import digest
from kvfs.files.node import Node
from kvfs.files.tree import Tree
from kvfs.models.model import Model
from kvfs.models.models import Models
from kvfs.names import AUTO, OPTIONS, PIN, PROMPT
from kvfs.prefixes.options_file import chosen_model
from kvfs.prefixes.record import Extent, Record, pack_records, unpack_records
from kvfs.prefixes.source import extent_of
from kvfs.prefixes.view import Kept, View
from kvfs.runner.claim import Claim, Stake
from kvfs.store.index import Blob
from kvfs.store.keys import Key, Kind
from kvfs.store.store import Loss, Store


class Prefix:
    def __init__(
        self, parts: list[Node], note: bytes, tree: Tree, store: Store, models: Models
    ) -> None:
        assert parts[0].parent is not None
        self.directory, self.parts, self.source_name = parts[0].parent, parts, parts[-1].name
        self.gone = False
        self.views: dict[Model, View] = {}
        self._tree, self._store, self._models = tree, store, models
        self._kept = {name: self._keep(name, *kept) for name, kept in unpack_records(note).items()}
        # The last text's state, which the next text is likely to need.
        self._outgoing = store.hold()
        self._forget_details()
        self.repin()
        self._mark_losses()
        if sum(record.drop_quoted_ask() for record in self.records):
            self.save()

    # Its models

    @property
    def view(self) -> View:
        """That of its own model, or of the default if it names none that is known."""
        return self.view_for(self._models.serving(chosen_model(self._tree, self.directory)))

    @property
    def unknown_model(self) -> str | None:
        """What is wrong with the model that its options name."""
        try:
            self._models.named(chosen_model(self._tree, self.directory), OPTIONS)
        except BadInput as error:
            return describe(error)
        return None

    def view_for(self, model: Model) -> View:
        if model not in self.views:
            self.views[model] = View(self, model, self._tree, self._store)
        return self.views[model]

    def kept(self, model: Model) -> Kept:
        if (name := self._name_for(model)) not in self._kept:
            self._kept[name] = self._keep(name, Record(), Stake())
            self.repin()
        return self._kept[name]

    # What it is now

    @property
    def source(self) -> Node:
        return self.parts[-1]

    @property
    def extent(self) -> Extent:
        return extent_of(self.parts)

    @property
    def has_source(self) -> bool:
        return not self.gone and self.directory.children.get(self.source_name) is self.source

    @property
    def readers(self) -> int:
        return self.parts[0].readers & self.source.readers

    @property
    def in_auto(self) -> bool:
        return self.directory.path.startswith(f"{AUTO}/")

    @property
    def is_being_edited(self) -> bool:
        return any(self._tree.open[part].writable for part in self.parts)

    @property
    def records(self) -> list[Record]:
        return [kept.record for kept in self._kept.values()]

    @property
    def keys(self) -> set[Key]:
        """That it holds for any model."""
        return {key for kept in self._kept.values() for key in kept.claim.keys}

    @property
    def has_own_chunk(self) -> bool:
        blobs = map(self._store.index.get, self.keys)
        return any(blob and blob.label.kind is Kind.CHUNK and self.owns(blob) for blob in blobs)

    def owns(self, blob: Blob) -> bool:
        """Whether no other prefix holds a blob."""
        return all(hold.owner in (self, None) for hold in self._store.ledger.holders[blob.key])

    # Changes

    def rewritten(self, parts: list[Node]) -> None:
        """The source has other text now, or is another file."""
        self.keep_old_text()
        self.parts, self.source_name = parts, parts[-1].name
        self._forget_details()
        self.repin()

    def keep_old_text(self) -> None:
        self._outgoing.add(self.keys)
        self._outgoing.touch()

    def forget_old_text(self) -> list[View]:
        """Call when the source is at rest.

        Returns the views that must first read the new text, to tell which of their chunks are from
        before the edit. A model that is not configured cannot, so it loses all.
        """
        readers, outdated = {self._name_for(model): model for model in self._models}, []
        for name, kept in list(self._kept.items()):
            if self._begins_with(kept.record.source):
                continue
            if name in readers and self._store.size_of(kept.claim.keys):
                outdated.append(self.view_for(readers[name]))
            elif readers.get(name) is not self.view.model:
                self._forget(name)
        if not outdated:
            self._outgoing.release()
        return outdated

    def forget(self, model: Model) -> None:
        self._forget(self._name_for(model))

    def repin(self) -> None:
        pinned = [*map(self._name_for, self._models)] if PIN in self.directory.children else []
        for name, kept in self._kept.items():
            kept.claim.pin(name in pinned)

    def save(self) -> None:
        if not self.gone:  # or it would blank the note of its successor
            self._tree.annotate(self.directory, self._packed)

    def discard(self) -> None:
        self._outgoing.release()
        for name in list(self._kept):
            self._forget(name)
        self.save()
        self.gone = True

    def _name_for(self, model: Model) -> str:
        return model.view(None if self.source_name == PROMPT else self.source_name)

    def _keep(self, name: str, record: Record, stake: Stake) -> Kept:
        claim, fingerprint = Claim(self._store, stake, self), name.partition(" ")[0]
        claim.changed = self.save
        if self.gone:
            claim.release()
        return Kept(
            record, claim, record.clock and self._models.clocks.get(fingerprint, *record.clock)
        )

    def _forget(self, name: str) -> None:
        if kept := self._kept.pop(name, None):
            kept.forget_reading()
            kept.claim.release()
            self.save()

    def _forget_details(self) -> None:
        """Those of another text, which they may quote."""
        for kept in self._kept.values():
            kept.forget_reading()
            if (record := kept.record).source != self.extent:
                record.error = record.last = record.ids = record.thread = record.cues = None

    def _packed(self) -> bytes:
        return pack_records({name: (k.record, k.claim.stake) for name, k in self._kept.items()})

    def _mark_losses(self) -> None:
        """What a once complete prefix lacks at the start was evicted during an earlier mount."""
        for kept in self._kept.values():
            for key in kept.record.required if kept.record.was_ready else ():
                if key not in self._store.index:
                    loss = Loss.EVICTION if key in kept.claim.keys else Loss.REMOVAL
                    self._store.losses.setdefault(key, loss)

    def _begins_with(self, extent: Extent | None) -> bool:
        if extent is None or extent == self.extent:
            return extent is not None
        if len(self.parts) > 1:
            return False
        try:
            return digest(self._tree.read(self.source)[: extent.size]) == extent.digest
        except OSError:
            return False  # state can be recomputed, and erased text must not stay
