"""Files that are in the way of one of the daemon's.

Those that kvfs wrote elsewhere are stale, and go. Any other is the user's, and is kept as
NAME.orig. In a copy the files come in any order, so each is kept until there is evidence.
"""

import os
import stat

from kvfs.files.node import Node
from kvfs.files.tree import Tree
from kvfs.names import ASIDE, IN_PREFIX, MAX_NAME_BYTES, META, REPORTS, STATUS, TOKENS
from kvfs.namespace.evidence import Meta, as_meta, describes


class Displaced:
    def __init__(self, tree: Tree, directory: Node) -> None:
        self._tree = tree
        self._directory = directory
        # The last file that came under each name, or its content if it has been dropped.
        self._latest: dict[str, Node | bytes] = {}
        self._doubtful: dict[str, Node] = {}  # by the report's name that each came under
        self._vouchers: dict[str, Meta] = {}  # for the reports that have not followed it yet

    def clear_names(self) -> None:
        """The directory has a source now."""
        children = self._directory.children
        for name in sorted(children.keys() & set(IN_PREFIX)):
            self.take(children[name], name)

    def take(self, node: Node, name: str) -> None:
        """Drop or set aside a node that has, or was to get, one of the daemon's names."""
        if name in REPORTS and stat.S_ISREG(node.access.mode):
            self._doubtful[name] = node
        self._latest[name] = node
        with self._tree.at_once():
            self._move_aside(node, name)
            self.review()
            self._drop_if_twin(node)

    def set_aside(self, node: Node, name: str) -> None:
        self._move_aside(node, name)
        self._drop_if_twin(node)

    def review(self) -> None:
        """Call when a file that was set aside is closed."""
        for name in META, STATUS, TOKENS:
            node = self._doubtful.get(name)
            if node is None or self._tree.open[node].unsaved:
                continue
            if name == META or name in self._vouchers:
                del self._doubtful[name]
                untouched = node.parent is self._directory and node.name.endswith(ASIDE)
                if untouched and self._is_report(name, data := self._tree.read(node)):
                    self._latest[name] = data
                    self._tree.remove(node)

    def latest(self, name: str) -> bytes | None:
        """What was last written under a name, during the present copy."""
        if isinstance(latest := self._latest.get(name), Node):
            return self._tree.open.content(latest) if latest.exists else None
        return latest

    def keep_all(self) -> None:
        """Another copy has begun, whose evidence says nothing of the files that came before."""
        self._doubtful.clear()

    def copy_ended(self) -> None:
        self._latest.clear()

    def _is_report(self, name: str, data: bytes) -> bool:
        """A meta.json speaks for itself, and for one file of each other name."""
        if name != META:
            return describes(self._vouchers.pop(name), name, data)
        if meta := as_meta(data):
            self._vouchers = dict.fromkeys((STATUS, TOKENS), meta)
        return meta is not None

    def _move_aside(self, node: Node, name: str) -> None:
        aside = name + ASIDE
        while aside in self._directory.children:
            aside += ASIDE
        if len(os.fsencode(aside)) > MAX_NAME_BYTES:
            aside = f"{node.id}{ASIDE}"
        self._tree.move(node, self._directory, aside)

    def _drop_if_twin(self, node: Node) -> None:
        """A script that writes the same bytes again and again leaves them once."""
        other = self._directory.children.get(node.name.removesuffix(ASIDE))
        if not (node.exists and other and other.name.endswith(ASIDE)) or node.is_directory:
            return
        alike = (node.digest, node.access) == (other.digest, other.access)
        if alike and not self._tree.open[node].writers and node not in self._doubtful.values():
            self._tree.remove(node)
