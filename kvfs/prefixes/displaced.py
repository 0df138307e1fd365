"""Files that arrive under one of the daemon's names.

Those of a copied prefix are stale, and go. Any other is the user's, and is kept as NAME.orig. In a
copy the files come in any order, so each is kept until there is proof of what it is.
"""

import re
import stat

from kvfs.files.tree import Node
from kvfs.prefixes.names import IN_PREFIX, META, REPORTS
from kvfs.prefixes.services import Services
from kvfs.prefixes.visitors import Visitors

_OUR_META = re.compile(rb'\{\n  "tokens": \d+,\n  "cached_tokens": \d+,\n  "bytes"')


class Displaced:
    def __init__(self, services: Services, directory: Node, visitors: Visitors) -> None:
        self._visitors = visitors
        self._services = services
        self._directory = directory
        self._arriving = False
        self._brought_by: int | None = None  # who may go on after a prefill has ended the copy
        self._doubtful: list[Node] = []

    def clear_names(self) -> None:
        """The directory has a source now."""
        children = self._directory.children
        for name in sorted(children.keys() & set(IN_PREFIX)):
            self.take(children[name], name)

    def take(self, node: Node, name: str) -> None:
        """Set aside a node that has, or was to get, one of the daemon's names."""
        tree, aside = self._services.tree, f"{name}.orig"
        while aside in self._directory.children:
            aside += ".orig"
        tree.move(node, self._directory, aside)
        self._services.announce(self._directory, name)
        if name in REPORTS and stat.S_ISREG(node.access.mode):
            self._doubtful.append(node)
            copier = self._visitors.copier
            proven = self._arriving or (copier and copier.pid == self._brought_by)
            if proven or (name == META and _OUR_META.match(tree.read(node))):
                self.prefix_is_arriving()

    def prefix_is_arriving(self) -> None:
        self._arriving = True
        self._brought_by = self._visitors.copier.pid if self._visitors.copier else None
        while self._doubtful:
            node = self._doubtful.pop()
            if node.parent is self._directory and node.name.endswith(".orig"):
                self._services.announce(self._directory, node.name)
                self._services.tree.remove(node)

    def copy_ended(self) -> None:
        self._arriving = False
        self._doubtful.clear()
