"""What becomes of the answer that an ask finds in its place: it stands, goes, or is set aside.

It stands only on evidence, and goes only if kvfs generated it.
"""

from kvfs.files.node import Node
from kvfs.files.tree import Tree
from kvfs.namespace.ask import Ask
from kvfs.namespace.evidence import Receipt, seal
from kvfs.namespace.folder import Folder
from kvfs.namespace.pairs import receipt_of
from kvfs.prefixes.options_file import options_files


class Standing:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree

    def context(self, folder: Folder, answer: str) -> str:
        """The seal of the source and options, as a reader would get them."""
        parts, options = folder.parts, options_files(self._tree, folder.directory, answer)
        digests = (self._tree.open.digest(node) for node in (*parts, *options.values()))
        return seal(" ".join(part.name for part in parts).encode(), *digests)

    def is_faithful_copy(self, folder: Folder, ask: Ask, old: Node, *, whole: bool) -> bool:
        """Whether a copy has brought the pair just as its meta.json describes it.

        Then the answer stands even if it is outdated, as it did in the original. Unless `whole`,
        options that have not come are excused, since the copy may have stalled before them.
        """
        listed = self._is_vouched_for(folder, ask, old) and folder.pairs.came_alike(old.name)
        return listed and folder.pairs.has_listed_inputs(folder.directory, whole=whole)

    def confirm(self, folder: Folder, ask: Ask, old: Node) -> bool:
        """Whether the answer stands, now that the ask waits for nothing else."""
        pairs, context = folder.pairs, self.context(folder, ask.answer_name)
        unlisted = ask.copied and folder.copy.proven and not pairs.has_receipts
        if unlisted and pairs.came_alike(old.name) and pairs.came_once(old.name):
            self.sign(old, ask, context)
            return True
        if self.is_faithful_copy(folder, ask, old, whole=False):
            return True
        receipt = receipt_of(old)
        current = receipt is not None and receipt.is_for(ask.seal, context)
        return current and (ask.put or self._is_vouched_for(folder, ask, old))

    def sign(self, answer: Node, ask: Ask, context: str, cut: str = "") -> None:
        receipt = Receipt(seal(answer.digest), ask.seal, context, cut)
        self._tree.set_receipt(answer, str(receipt).encode())

    def is_plainly_stale(self, folder: Folder, ask: Ask, old: Node) -> bool:
        """Whether the answer can go before the ask is judged.

        Where there is no source, a user's `ask` and `answer` may be just files.
        """
        if folder.copy.going or old.name in folder.pairs.new:
            return False
        if (receipt := receipt_of(old)) is None:
            return not ask.put and bool(folder.parts)
        whole = not self._tree.open[ask.file].writers
        return not ask.put or (whole and receipt.ask != seal(ask.file.digest))

    def clear(self, folder: Folder, ask: Ask) -> None:
        """One that came with this very ask is not what its writer meant to replace."""
        old = folder.directory.children.get(ask.answer_name)
        if old is None or old.is_directory:
            return
        if (
            not old.receipt
            or self._tree.open[old].writers
            or self._is_vouched_for(folder, ask, old)
        ):
            folder.displaced.set_aside(old, old.name)
        else:
            self._tree.remove(old)

    def _is_vouched_for(self, folder: Folder, ask: Ask, old: Node) -> bool:
        whole = ask.question is not None and not self._tree.open[old].writers
        return whole and folder.pairs.are_listed_together(old, ask.seal)
