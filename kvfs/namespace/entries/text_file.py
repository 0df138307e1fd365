"""A prefix's `text`: exactly what the model reads."""

from kvfs.models.prompts import Reading
from kvfs.names import TEXT
from kvfs.namespace.entries.base import Handle, writes
from kvfs.namespace.entries.derived import Derived, Place
from kvfs.processes import Caller


class TextFile(Derived):
    """The name is still the user's to take."""

    def __init__(self, place: Place) -> None:
        super().__init__(place, TEXT)

    async def content(self) -> bytes:
        view = self.folder.live_view
        if view and isinstance(reading := await view.read(), Reading):
            return view.model.vocabulary.spelling(reading.chain.tokens)
        return b""

    async def open(self, flags: int, caller: Caller) -> Handle:
        if writes(flags):
            self.make_way(caller)
        return await super().open(flags, caller)
