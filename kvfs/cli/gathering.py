"""Finding the text files under some paths, and laying them out as one source."""

import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from kvfs.daemon.mounts import FILESYSTEM, filesystem_at
from kvfs.errors import BadInput, describe
from kvfs.inputs import read_text
from kvfs.names import MAX_FILE_BYTES
from kvfs.sizes import format_size


class Section(NamedTuple):
    mtime_ns: int
    text: bytes


@dataclass
class Gathered:
    sections: dict[Path, Section] = field(default_factory=dict)
    skipped: dict[Path, str] = field(default_factory=dict)  # with the reason
    directories: set[Path] = field(default_factory=set)  # in which a change could matter
    shared: int = 0o044  # the read bits that all files give their group and others

    def after(self, old: bytes) -> bytes:
        """What is as it was keeps its order, and what has changed goes last."""

        def place(section: Section) -> tuple[bool, int, Section]:
            return (at := old.find(section.text)) < 0, at, section

        return b"".join(section.text for section in sorted(self.sections.values(), key=place))


def gather(paths: Sequence[Path], prefix: Path) -> Gathered:
    found = Gathered()
    found.directories = {path if path.is_dir() else path.parent for path in paths}
    root = Path(os.path.commonpath([*found.directories]))
    found.directories |= {Path(os.path.realpath(p)).parent for p in paths if not p.is_dir()}
    for path in paths:
        for file in _walk(path, prefix, found) if path.is_dir() else [path]:
            try:
                _read(file, os.fsencode(file.relative_to(root)).decode(errors="replace"), found)
            except (BadInput, OSError) as error:
                found.skipped[file] = describe(error)
    return found


def _read(file: Path, name: str, found: Gathered) -> None:
    status = file.stat()
    if not file.is_file():
        raise BadInput("it is not a regular file")
    if status.st_size > MAX_FILE_BYTES:
        raise BadInput(f"it is larger than {format_size(MAX_FILE_BYTES)}")
    try:
        text = read_text(file.read_bytes(), name).removesuffix("\n")
    except BadInput:
        raise BadInput("it is not UTF-8 text") from None
    section = f'<file name="{name}">\n{text}\n</file>\n\n'
    found.sections[file] = Section(status.st_mtime_ns, section.encode())
    found.shared &= status.st_mode
    found.skipped.pop(file, None)


def _walk(top: Path, prefix: Path, found: Gathered) -> Iterator[Path]:
    def unreadable(error: OSError) -> None:
        found.skipped[Path(error.filename)] = describe(error)

    in_repository = any((above / ".git").exists() for above in top.resolve().parents)
    ignored = _ignored(top) if in_repository else set()
    for name, directories, files in os.walk(top, onerror=unreadable):
        if (here := Path(name)).resolve() == prefix:
            found.skipped[here], directories[:] = "it is the prefix itself", []
            continue
        found.directories.add(here)
        ignored |= _ignored(here) if ".git" in (*directories, *files) else set()
        paths, directories[:] = [here / one for one in (*directories, *files) if one != ".git"], []
        for path in paths:
            if path in ignored:
                found.skipped[path] = "git ignores it"
            elif path.is_symlink():
                found.skipped[path] = "it is a link"
            elif not path.is_dir():
                yield path
            elif not (path.is_mount() and filesystem_at(path) == FILESYSTEM):
                directories.append(path.name)


def _ignored(directory: Path) -> set[Path]:
    """Without git's answer, a secret that it ignores would be read."""

    def git(words: str) -> subprocess.CompletedProcess[bytes]:
        return subprocess.run(["git", *words.split()], cwd=directory, capture_output=True)

    with suppress(FileNotFoundError):
        if git("check-ignore -q .").returncode == 0:
            return set()  # it was named, although all of it is ignored
        done = git("ls-files -z --others --ignored --exclude-standard --directory")
        if done.returncode == 0:
            return {directory / os.fsdecode(name) for name in done.stdout.split(b"\0") if name}
    raise BadInput(f"git cannot say what it ignores in {directory}: name the files themselves")
