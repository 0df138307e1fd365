"""Which asks and answers have come to a directory, and what speaks for their belonging together."""

from collections.abc import Callable
from typing import NamedTuple

from kvfs.files.node import Node
from kvfs.names import SAY, SOURCES, ask_name, is_answer, is_options, is_say
from kvfs.namespace.evidence import ANOTHER_ASK, SAID, Meta, Receipt, seal


def receipt_of(answer: Node) -> Receipt | None:
    """None unless the file is as kvfs generated it."""
    return Receipt.parse(answer.receipt.decode()) if answer.receipt else None


def listed_receipt(answer: Node, ask: Node | None) -> Receipt:
    """What meta.json says of an answer. It names the ask beside it, since a copy is to keep the
    pair even if kvfs did not make the one from the other."""
    beside = seal(ask.digest) if ask else ""
    if (receipt := receipt_of(answer)) is None:
        return Receipt(seal(answer.digest), beside, "")
    if receipt.context == SAID:
        return receipt._replace(ask=beside)
    return receipt if receipt.ask == beside else receipt._replace(ask=beside, context=ANOTHER_ASK)


def listed_inputs(directory: Node) -> dict[str, str]:
    files = directory.children.items()
    return {name: seal(file.digest) for name, file in files if name in SOURCES or is_options(name)}


def listed_says(directory: Node) -> dict[str, str]:
    return {name: seal(file.digest) for name, file in directory.children.items() if is_say(name)}


class Author(NamedTuple):
    pid: int
    exclusive: bool


class Coming(NamedTuple):
    author: Author | None  # None once it has said that no more will come
    again: bool


class Pairs:
    """A file is new from when it is written until an ask has been judged by it.

    That can outlast its copy, which may only have stalled between an answer and its ask.
    """

    def __init__(self) -> None:
        self.new: dict[str, Coming] = {}
        self._meta: Meta | None = None  # the last that came
        self._since_last_copy: set[str] = set()  # of the answers

    def arrive(self, name: str, author: Author) -> None:
        self.new[name] = Coming(author, again=name in self.new)
        if is_answer(name):
            self._since_last_copy.add(name)

    def vouch(self, meta: Meta) -> None:
        self._meta = meta

    def author_of(self, name: str) -> Author | None:
        return self.new[name].author if name in self.new else None

    # What speaks for a pair

    @property
    def has_receipts(self) -> bool:
        return self._meta is not None and self._meta.answers is not None

    def receipt_for(self, answer: Node) -> Receipt | None:
        """What a copied meta.json says of exactly this new answer."""
        answers = self._meta.answers if self._meta and answer.name in self.new else None
        receipt = (
            Receipt.parse(answers[answer.name]) if answers and answer.name in answers else None
        )
        return receipt if receipt and receipt.answer == seal(answer.digest) else None

    def are_listed_together(self, answer: Node, ask: str) -> bool:
        """Whether a copied meta.json names this answer as that of an ask, given by its seal."""
        receipt, came = self.receipt_for(answer), self.new.get(ask_name(answer.name))
        return bool(receipt and receipt.ask == ask and came and not came.again)

    def has_listed_say(self, name: str, text: str) -> bool:
        """`text` is its seal."""
        return self._meta is not None and self._meta.says.get(name) == text

    def has_listed_inputs(self, directory: Node, *, whole: bool) -> bool:
        """Whether the source and options are those in the copied meta.json, or some of them."""
        here, listed = listed_inputs(directory), self._meta.inputs if self._meta else {}
        return here == listed if whole else here.items() <= listed.items()

    def came_alike(self, answer: str) -> bool:
        """A guess, which can only speak against a pair: whether one author made both files."""
        author = self.author_of(answer)
        return author is not None and author == self.author_of(ask_name(answer))

    def came_once(self, answer: str) -> bool:
        return not any(self.new[name].again for name in (answer, ask_name(answer)))

    # Forgetting

    def forget(self, answer: str) -> None:
        self.new.pop(answer, None)
        self.new.pop(ask_name(answer), None)
        self.new.pop(ask_name(answer, SAY), None)

    def expect_no_more(self) -> None:
        for name in self._since_last_copy:
            if name in self.new and ask_name(name) not in self.new:
                self.new[name] = self.new[name]._replace(author=None)

    def copy_ended(self, is_judged: Callable[[str], bool]) -> None:
        names, self._since_last_copy = self._since_last_copy, set()
        for name in filter(is_judged, names):
            self.forget(name)
