"""Which asks and answers have been brought to a directory, and which of them belong together."""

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
    """What meta.json says of an answer: which ask stands beside it, and if that is its own, the
    context. A copy is to keep the pair either way."""
    receipt, beside = receipt_of(answer), seal(ask.digest) if ask else ""
    context = "" if receipt is None else receipt.context if receipt.ask == beside else UNRECORDED
    return Receipt(seal(answer.digest), beside, context)


class Coming(NamedTuple):
    pid: int
    exclusive: bool
    again: bool


class Pairs:
    """A file counts as brought from when it is written until an ask has been judged by it."""

    def __init__(self) -> None:
        self.brought: dict[str, Coming] = {}
        # From the last meta.json that was brought, if that lists any.
        self._receipts: dict[str, str | None] | None = None

    def bring(self, name: str, pid: int, *, exclusive: bool) -> None:
        self.brought[name] = Coming(pid, exclusive, again=name in self.brought)

    def make_way(self, answer: str, pid: int) -> None:
        """A process means to write a pending answer, which must be out of its sight for that."""
        name = ask_name(answer)
        came = self.brought.get(name)
        self.brought[name] = Coming(pid, True, again=came is None or came.again or came.pid != pid)

    def vouch(self, meta: Meta) -> None:
        self._receipts = meta.answers

    def receipt_for(self, answer: Node) -> Receipt | None:
        """What a brought meta.json says of exactly this brought answer."""
        listed = (self._receipts or {}).get(answer.name) if answer.name in self.brought else None
        receipt = Receipt.parse(listed) if listed else None
        return receipt if receipt and receipt.answer == seal(answer.digest) else None

    def are_listed_together(self, answer: Node, ask: str) -> bool:
        """Whether a brought meta.json names this answer as that of an ask, given by its seal."""
        receipt, arrival = self.receipt_for(answer), self.brought.get(ask_name(answer.name))
        return bool(receipt and receipt.ask == ask and not (arrival and arrival.again))

    def came_together(self, answer: Node, copy: Copy) -> bool:
        """Where no receipt can tell: whether one proven copy wrote both files, once each."""
        if self._receipts is not None and self._receipts.get(answer.name, "") is not None:
            return False
        first, second = map(self.brought.get, (answer.name, ask_name(answer.name)))
        if not (copy.proven and first and second) or first.again or second.again:
            return False
        return first.pid == second.pid and first.pid in copy.copiers

    def forget(self, answer: str) -> None:
        self.brought.pop(answer, None)
        self.brought.pop(ask_name(answer), None)

    def forget_answers(self) -> None:
        self.brought = {name: came for name, came in self.brought.items() if not is_answer(name)}
