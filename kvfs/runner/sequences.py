"""What the context holds. llama.cpp accepts holes and repeats, so positions are tracked here."""

import time
from dataclasses import dataclass, field

from kvfs.runner.checkpoints import NEAR
from kvfs.runner.plan import Plan, Resident
from kvfs.tokens import Tokens, as_tokens, shared_length


@dataclass(eq=False)
class Sequence:
    id: int
    tokens: Tokens = field(default_factory=lambda: as_tokens([]))
    length: int = 0  # how many tokens are decoded
    stored: int = 0  # how many of them the store has had
    valued: int = 0  # how many are worth keeping; an ask's own are not
    busy: bool = False
    used: float = 0.0

    def forget(self) -> None:
        self.length = self.stored = self.valued = 0
        self.used = 0.0

    def rest(self, tokens: Tokens) -> None:
        self.tokens, self.busy, self.used = tokens, False, time.monotonic()


class Sequences:
    def __init__(self, count: int) -> None:
        self.all = [Sequence(number) for number in range(count)]

    def residents(self, tokens: Tokens, stored: int) -> list[Resident]:
        """The sequences that start like `tokens`, of which the store has `stored`."""
        found = []
        for sequence in self.all:
            shared = shared_length(sequence.tokens[: sequence.length], tokens)
            if stored < min(shared, sequence.stored):
                shared = stored  # the context is a cache over the store: what was deleted is gone
            if shared:
                live = shared == sequence.length and not sequence.busy
                found.append(Resident(sequence.id, shared, live))
        return found

    def choose(self, plan: Plan) -> Sequence:
        """The donor itself if that loses nothing of value, or else the one longest unused."""
        if plan.donor is not None:
            donor = self.all[plan.donor]
            if not donor.busy and plan.kept + NEAR >= min(donor.valued, donor.length):
                return donor
        return min((sequence for sequence in self.all if not sequence.busy), key=_last_use)

    def oldest_idle(self) -> Sequence | None:
        idle = (sequence for sequence in self.all if sequence.length and not sequence.busy)
        return min(idle, key=_last_use, default=None)


def _last_use(sequence: Sequence) -> float:
    return sequence.used
