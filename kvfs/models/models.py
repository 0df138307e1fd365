"""The mount's models by name, and the state that they and others have in the store."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from kvfs.engine.profile import last_name
from kvfs.errors import BadInput, KvfsError
from kvfs.models.clocks import Clocks
from kvfs.models.model import Model
from kvfs.runner.rota import Rota
from kvfs.store.keys import Fingerprint
from kvfs.store.store import Store


class Models:
    def __init__(
        self,
        models: Sequence[Model],
        store: Store,
        rota: Rota,
        clocks: Clocks,
        memo: Mapping[str, Any],
    ) -> None:
        self.default, self.clocks = models[0], clocks
        self._models = {model.name: model for model in models}
        self._store, self._rota, self._memo = store, rota, memo

    def __iter__(self) -> Iterator[Model]:
        return iter(self._models.values())

    def __len__(self) -> int:
        return len(self._models)

    def serving(self, name: str | None) -> Model:
        """The default serves any name that is not a model's."""
        return self._models.get(name or "", self.default)

    def named(self, name: str | None, where: str) -> Model:
        if name is not None and name not in self._models:
            raise _unknown(where, name, self._models)
        return self.serving(name)

    # Stored state

    async def identify_likely_owners(self) -> None:
        """Call at mount. A file that was touched must be hashed again, or its pins would lapse."""
        names = {last_name(fingerprint, self._memo) for fingerprint in self._store.bytes_by_model}
        files = {model.file for model in self if model.name in names}
        for model in self:
            if model.file in files:
                with suppress(KvfsError, OSError):
                    await model.identify()

    def owners(self, fingerprint: Fingerprint) -> list[Model]:
        """Of those that are identified."""
        return [model for model in self if model.recognizes(fingerprint)]

    async def objection(self, fingerprint: Fingerprint) -> str | None:
        """Why state is of no use here, if it is not. Models are identified until one owns it."""
        for model in self:
            if not self.owners(fingerprint):
                with suppress(KvfsError, OSError):
                    await model.identify()
        if self.owners(fingerprint):
            return None
        closest = self._kin(fingerprint) or self.default.fingerprint
        return f"foreign: {closest.difference(fingerprint) if closest else 'of another model'}"

    async def drop(self, name: str) -> None:
        if name in self._models:
            await self._models[name].identify()
        named = {model.name: model.fingerprint for model in self} | self._leftovers()
        if (fingerprint := named.get(name)) is None:
            raise _unknown("drop", name, named)
        self._store.remove([fingerprint])

    def clear(self) -> None:
        self._store.remove(self._store.bytes_by_model)

    async def sleep(self) -> None:
        await self._rota.sleep()
        for model in self:
            await model.dismiss_helpers()

    # Reports

    def listing(self) -> dict[str, dict[str, Any]]:
        listed = {
            model.name: {"configured": True, "default": model is self.default, **model.summary()}
            for model in self
        }
        for name, fingerprint in self._leftovers().items():
            kin = self._kin(fingerprint)
            listed[name] = dict.fromkeys(listed[self.default.name]) | {
                "configured": False,
                "default": False,
                "loaded": False,
                "bytes": self._store.bytes_by_model[fingerprint],
                "fingerprint": fingerprint.key.hex(),
                "notice": kin and kin.difference(fingerprint),
            }
        return listed

    def counts(self) -> dict[str, Any]:
        sums = Counter[str]()
        for model in self:
            sums.update(model.counts())
        pids = filter(None, (model.pid for model in (self.default, *self)))
        return {"engine_pid": next(pids, None), **sums}

    def _leftovers(self) -> dict[str, Fingerprint]:
        """The models that have only left state behind."""
        stored = (+self._store.bytes_by_model).keys() - {model.fingerprint for model in self}
        names = {fingerprint: last_name(fingerprint, self._memo) for fingerprint in stored}
        takers = Counter([*self._models, *names.values()])
        return {
            name if takers[name] == 1 else f"{name}-{fingerprint.key.hex()[:8]}": fingerprint
            for fingerprint, name in sorted(names.items(), key=lambda item: item[0].key)
        }

    def _kin(self, fingerprint: Fingerprint) -> Fingerprint | None:
        """That of a model with the same weights."""
        ours, weights = (model.fingerprint for model in self), fingerprint.settings.get("weights")
        return next((own for own in ours if own and own.settings["weights"] == weights), None)


def _unknown(where: str, name: str, known: Mapping[str, object]) -> BadInput:
    return BadInput(f"{where}: there is no model {name!r:.80}: choose from {', '.join(known)}")
