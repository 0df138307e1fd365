"""What is known of a model without loading it, and finding that out. Methods that learn block.

The memo keeps what is slow to find out between mounts: facts, hashes, verdicts and costs.
"""

import json
from collections.abc import Mapping, MutableMapping
from contextlib import suppress
from dataclasses import asdict, fields
from functools import cached_property
from importlib.metadata import version
from typing import Any

from kvfs.engine.costs import Costs
from kvfs.engine.facts import Facts
from kvfs.engine.settings import Layout, Mode, Settings
from kvfs.engine.vocabulary import Helper, Vocabulary
from kvfs.engine.weights import Weights, model_files
from kvfs.errors import BadInput, CannotStart, describe
from kvfs.store.keys import Fingerprint

# The memo's keys name the fields, so that what has other fields is found out anew.
_FACTS, _COSTS = (" ".join(field.name for field in fields(kind)) for kind in (Facts, Costs))


class Profile:
    def __init__(self, name: str, settings: Settings, memo: MutableMapping[str, Any]) -> None:
        self.name, self.settings = name, settings
        self.weights = Weights(settings.model, memo)
        self.facts: Facts | None = None
        self.verdict: Layout | None = None  # the probe's, which needs the model loaded
        self._memo = memo
        self._assumed = Layout(Mode.CHUNKS)
        self._fingerprints: dict[Mode, Fingerprint] = {}
        self._unreadable: dict[str, str] = {}  # why, by the files' stamp
        self._helpers = [Helper(role, self.weights) for role in ("tokenizer", "grammars")]
        with suppress(OSError):
            self._recall(self.weights.stamp())

    @property
    def is_identified(self) -> bool:
        return bool(self._fingerprints)

    @property
    def context_size(self) -> int:
        assert self.facts is not None
        return self.facts.context_size(self.settings)

    @property
    def layout(self) -> Layout:
        """Before the verdict it is a guess, by which state can be named but not computed."""
        return self.verdict or self._assumed

    @property
    def fingerprint(self) -> Fingerprint:
        return self._fingerprints[self.layout.mode]

    @cached_property
    def vocabulary(self) -> Vocabulary:
        self._memo[f"name {self.weights.hash}"] = self.name
        return Vocabulary(*self._helpers)

    def learn_facts(self) -> None:
        if self.facts is None:
            self._learn(hashing=False)
            self.dismiss_helpers()

    def identify(self) -> None:
        while not self.is_identified:
            self._learn(hashing=True)

    def recognizes(self, fingerprint: Fingerprint) -> bool:
        """Whether state is this model's. Its mode is then the best guess at a missing verdict."""
        for mode, own in self._fingerprints.items():
            if own == fingerprint:
                self._assumed = Layout(mode)
        return self.is_identified and fingerprint == self.fingerprint

    def keep_verdict(self, layout: Layout) -> None:
        self._memo[self._shape] = asdict(layout)
        self.verdict = layout

    def costs(self, setup: list[object]) -> Costs | None:
        """`setup` is all that they depend on besides the model and the shape of its state."""
        known = self._memo.get(self._costs_key(setup))
        return Costs(**known) if known else None

    def keep_costs(self, setup: list[object], costs: Costs) -> None:
        self._memo[self._costs_key(setup)] = asdict(costs)

    def dismiss_helpers(self) -> None:
        """Those that are idle. They start again when they are needed."""
        for helper in self._helpers:
            helper.dismiss()

    def close(self) -> None:
        for helper in self._helpers:
            helper.close()

    def _costs_key(self, setup: list[object]) -> str:
        return f"costs {_COSTS} {self._shape} {json.dumps(setup)}"

    def _learn(self, *, hashing: bool) -> None:
        model_files(self.settings.model)
        self.dismiss_helpers()  # one may have read files that have been replaced since
        stamp = self.weights.stamp()
        facts = self._memo.get(f"{_FACTS} {stamp}") or self._read_facts(stamp)
        if hashing:
            self.weights.present_hash()
        if self.weights.stamp() == stamp:
            self._memo[f"{_FACTS} {stamp}"] = facts
            self._recall(stamp)

    def _read_facts(self, stamp: str) -> dict[str, Any]:
        if stamp not in self._unreadable:
            try:
                cause = f"llama.cpp cannot read {self.settings.model}"
                return asdict(self._helpers[0].call(lambda reader: reader.facts(), cause))
            except (CannotStart, BadInput) as error:
                self._unreadable[stamp] = describe(error)
                self.dismiss_helpers()
        raise CannotStart(self._unreadable[stamp])

    def _recall(self, stamp: str) -> None:
        if facts := self._memo.get(f"{_FACTS} {stamp}"):
            self.facts = Facts(**facts)
        if not (facts and self.facts and stamp in self._memo):
            return
        self.weights.hash = self._memo[stamp]
        shape = {
            "weights": self.weights.hash,
            "llama.cpp": f"llama-cpp-python {version('llama-cpp-python')}",
            **self.facts.state_settings(self.settings),
        }
        self._shape = json.dumps(shape)
        if verdict := self._memo.get(self._shape):
            self.verdict = Layout(**verdict | {"mode": Mode(verdict["mode"])})
        self._fingerprints = {mode: Fingerprint.of(shape | {"mode": mode}) for mode in Mode}


def last_name(fingerprint: Fingerprint, memo: Mapping[str, Any]) -> str:
    """What a model's weights were called when they were last used here."""
    return str(memo.get(f"name {fingerprint.settings.get('weights')}", "unnamed"))
