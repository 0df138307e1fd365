"""A directory's options.json."""

import os
import stat

from kvfs.errors import BadInput
from kvfs.files.node import Node
from kvfs.files.tree import Tree
from kvfs.inputs import check, read_json, read_text
from kvfs.names import OPTIONS
from kvfs.options import Options

_MOST_LINKS = 8


def read_options(data: bytes) -> Options:
    text = read_text(data, OPTIONS)
    return check(Options, read_json(text, OPTIONS), OPTIONS) if text.strip() else Options()


def options_file(tree: Tree, directory: Node) -> Node | None:
    """Links are followed inside the mount, to files that their owner could read."""
    if (first := directory.children.get(OPTIONS)) is None:
        return None
    node: Node | None = directory
    steps, links = [OPTIONS], 0
    while node and steps:
        step = steps.pop(0)
        node = {"": node, ".": node, "..": node.parent}.get(step, node.children.get(step))
        if node and stat.S_ISLNK(node.access.mode):
            target, links = os.fsdecode(tree.read(node)), links + 1
            steps[:0] = target.split("/")
            node = None if target.startswith("/") or links > _MOST_LINKS else node.parent
    if not (node and stat.S_ISREG(node.access.mode) and _is_open_to(first.access.uid, node)):
        raise BadInput(f"{OPTIONS} must be a file, or a relative link to one inside the mount")
    return node


def _is_open_to(uid: int, file: Node) -> bool:
    return uid in (0, file.access.uid) or bool(file.readers & stat.S_IROTH)
