"""Which asks and answers have been brought to a directory, and which of them belong together."""

from collections.abc import Callable
from typing import NamedTuple

from kvfs.files.tree import Node
from kvfs.prefixes.copying import Copy
from kvfs.prefixes.evidence import UNRECORDED, Meta, Receipt, seal
from kvfs.prefixes.names import ask_name, is_answer


def receipt_of(answer: Node) -> Receipt | None:
    """None if the file is not as kvfs generated it."""
    if answer.receipt is None:
        return Receipt(seal(answer.digest), "", UNRECORDED)
    return Receipt.parse(answer.receipt.decode()) if answer.receipt else None


def listed_receipt(answer: Node, ask: Node | None) -> Receipt:
    """What meta.json says of an answer. It names the ask beside it, since a copy is to keep the
    pair even if kvfs did not make the one from the other."""
    beside = seal(ask.digest) if ask else ""
    if (receipt := receipt_of(answer)) is None:
        return Receipt(seal(answer.digest), beside, "")
    return receipt if receipt.ask == beside else receipt._replace(ask=beside, context=UNRECORDED)


class Coming(NamedTuple):
    """How a file came."""

    pid: int | None  # None once that copy is finished
    exclusive: bool
    again: bool
    expects_room: bool  # whether its writer would stumble over a pending answer


class Pairs:
    """A file counts as brought from when it is written until an ask has been judged by it."""

    def __init__(self) -> None:
        self.brought: dict[str, Coming] = {}
        # From the last meta.json that was brought, if that lists any.
        self._receipts: dict[str, str | None] | None = None

    def bring(self, name: str, pid: int, *, exclusive: bool) -> None:
        self.brought[name] = Coming(pid, exclusive, name in self.brought, exclusive)

    def make_way(self, answer: str, pid: int) -> None:
        """A process means to write a pending answer, which must be out of its sight for that."""
        name = ask_name(answer)
        came = self.brought.get(name, Coming(pid, False, True, True))
        self.brought[name] = came._replace(pid=pid, expects_room=True)

    def vouch(self, meta: Meta) -> None:
        self._receipts = meta.answers

    def receipt_for(self, answer: Node) -> Receipt | None:
        """What a brought meta.json says of exactly this brought answer."""
        listed = (self._receipts or {}).get(answer.name) if answer.name in self.brought else None
        receipt = Receipt.parse(listed) if listed else None
        return receipt if receipt and receipt.answer == seal(answer.digest) else None

    def are_listed_together(self, answer: Node, ask: str) -> bool:
        """Whether a brought meta.json names this answer as that of an ask, given by its seal."""
        receipt, came = self.receipt_for(answer), self.brought.get(ask_name(answer.name))
        return bool(receipt and receipt.ask == ask and came and not came.again)

    def came_alike(self, answer: Node) -> bool:
        """A guess, which can only speak against a pair: whether one writer made both files."""
        first, second = map(self.brought.get, (answer.name, ask_name(answer.name)))
        return bool(first and second and first.pid is not None and first[:2] == second[:2])

    def came_in(self, copy: Copy, answer: Node) -> bool:
        """Where no receipt can tell: whether one proven copy wrote both files, once each."""
        if self._receipts is not None and self._receipts.get(answer.name, "") is not None:
            return False
        if not (copy.proven and self.came_alike(answer)):
            return False
        first, second = self.brought[answer.name], self.brought[ask_name(answer.name)]
        return first.pid in copy.copiers and not (first.again or second.again)

    def forget_judged(self, is_judged: Callable[[str], bool]) -> None:
        """An answer that still lacks its ask stays brought, since its copy may have stalled."""
        for name in [name for name in self.brought if is_answer(name) and is_judged(name)]:
            self.forget(name)

    def expect_no_more(self) -> None:
        for name, came in self.brought.items():
            if is_answer(name) and ask_name(name) not in self.brought:
                self.brought[name] = came._replace(pid=None)

    def forget(self, answer: str) -> None:
        self.brought.pop(answer, None)
        self.brought.pop(ask_name(answer), None)

    def forget_answers(self) -> None:
        self.brought = {name: came for name, came in self.brought.items() if not is_answer(name)}
