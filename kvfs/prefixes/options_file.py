"""A directory's options.json, and each ask's own."""

import os
import stat
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from cachetools import LRUCache, cached

from kvfs.errors import BadInput
from kvfs.files.node import Node
from kvfs.files.tree import Tree
from kvfs.inputs import check, read_json, read_text
from kvfs.names import OPTIONS, options_names
from kvfs.options import Options

_MOST_LINKS = 8


def read_options(files: Mapping[str, bytes]) -> Options:
    """By name. A later file's keys replace an earlier one's."""
    fields: dict[str, Any] = {}
    for name, data in files.items():
        own = _parsed(data, name)
        check(Options, own, name)
        fields |= own
    return check(Options, fields, " with ".join(files))


def chosen_model(tree: Tree, directory: Node) -> str | None:
    """The one that options.json names, whatever else is wrong with that."""
    with suppress(BadInput, OSError):
        if file := options_file(tree, directory):
            return _model_in(tree, file)
    return None


@cached(LRUCache(1024), key=lambda tree, file: file.digest)
def _model_in(tree: Tree, file: Node) -> str | None:
    with suppress(BadInput):
        fields = _parsed(tree.read(file), OPTIONS)
        if isinstance(fields, dict) and isinstance(name := fields.get("model"), str):
            return name
    return None


def _parsed(data: bytes, name: str) -> Any:
    text = read_text(data, name)
    return read_json(text, name) if text.strip() else {}


def options_files(tree: Tree, directory: Node, answer: str) -> dict[str, Node]:
    files = {name: options_file(tree, directory, name) for name in options_names(answer)}
    return {name: file for name, file in files.items() if file}


def options_file(tree: Tree, directory: Node, name: str = OPTIONS) -> Node | None:
    """Links are followed inside the mount, to files that their owner could read."""
    if (first := directory.children.get(name)) is None:
        return None
    node: Node | None = directory
    steps, links = [name], 0
    while node and steps:
        step = steps.pop(0)
        node = {"": node, ".": node, "..": node.parent}.get(step, node.children.get(step))
        if node and stat.S_ISLNK(node.access.mode):
            target, links = os.fsdecode(tree.read(node)), links + 1
            steps[:0] = target.split("/")
            node = None if target.startswith("/") or links > _MOST_LINKS else node.parent
    if not (node and stat.S_ISREG(node.access.mode) and _is_open_to(first.access.uid, node)):
        raise BadInput(f"{name} must be a file, or a relative link to one inside the mount")
    return node


def _is_open_to(uid: int, file: Node) -> bool:
    return uid in (0, file.access.uid) or bool(file.readers & stat.S_IROTH)
