"""The files in /.kvfs."""

import stat

from kvfs import names
from kvfs.errors import KvfsError, describe
from kvfs.files.node import Node
from kvfs.inputs import read_text
from kvfs.namespace.commands import Commands
from kvfs.namespace.entries.base import Attributes, Handle, writes
from kvfs.namespace.entries.derived import Derived, Place, derived_attributes
from kvfs.namespace.evidence import is_control_report
from kvfs.namespace.folder import Folder
from kvfs.namespace.reports import Reports, as_json
from kvfs.processes import Caller
from kvfs.sizes import parse_size
from kvfs.store.store import Store

_MAX_QUOTA_TEXT = 256


class Control(Derived):
    def __init__(self, place: Place, name: str, reports: Reports, store: Store) -> None:
        super().__init__(place, name)
        self.reports, self.store = reports, store

    async def attributes(self) -> Attributes:
        if self.name != names.OVERVIEW:
            return await super().attributes()
        return private(self.folder)  # too slow to build for every stat, and it names all prefixes

    async def open(self, flags: int, caller: Caller) -> Handle:
        if self.name == names.QUOTA and writes(flags):
            return _QuotaWriter(self)
        return await super().open(flags, caller)

    async def content(self) -> bytes:
        reports = self.reports
        match self.name:
            case names.QUOTA:
                return f"{self.store.quota}\n".encode()
            case names.STATUS:
                return reports.status(self.folder)
            case names.OVERVIEW:
                return as_json(reports.overview(), indent=None)
            case names.MODELS:
                return as_json(reports.models())
            case names.MODEL:
                return as_json(await reports.model())
        return as_json(reports.stats())

    def overwrite(self, node: Node, caller: Caller) -> None:
        if self.name == names.QUOTA:
            self.set_quota(self.tree.open.content(node))
            self.tree.remove(node)
        else:
            overwrite_report(self, node)

    def set_quota(self, data: bytes, *, apply: bool = True) -> None:
        store = self.store
        try:
            quota = parse_size(read_text(data[:_MAX_QUOTA_TEXT], names.QUOTA))
            (store.set_quota if apply else store.check_quota)(quota)
        except KvfsError as error:
            self.folder.set_problem(names.QUOTA, describe(error))
            raise
        self.folder.set_problem(names.QUOTA, None)


class _QuotaWriter(Handle):
    """Checks at each write, whose errors the shell reports, and applies the whole at the close."""

    def __init__(self, quota: Control) -> None:
        self._quota = quota
        self._text = b""

    def write(self, offset: int, data: bytes) -> None:
        text, self._text = self._text + data, b""
        self._quota.set_quota(text, apply=False)
        self._text = text[:_MAX_QUOTA_TEXT]

    async def flush(self) -> None:
        text, self._text = self._text, b""
        if text:
            self._quota.set_quota(text)


class Ctl(Derived):
    """It reads as empty, so that a copy of a whole mount commands nothing."""

    def __init__(self, place: Place, commands: Commands) -> None:
        super().__init__(place, names.CTL)
        self._commands = commands

    async def attributes(self) -> Attributes:
        return private(self.folder)

    async def content(self) -> bytes:
        return b""

    async def open(self, flags: int, caller: Caller) -> Handle:
        return _CommandWriter(self.folder, self._commands) if writes(flags) else Handle()

    def overwrite(self, node: Node, caller: Caller) -> None:
        if self.tree.open.content(node):
            self.folder.set_problem(names.CTL, "it was not obeyed: write to it, not over it")
            self.folder.displaced.set_aside(node, self.name)
        else:
            self.tree.remove(node)


class _CommandWriter(Handle):
    """Each write is whole commands, and returns when they are done, since shells ignore close."""

    def __init__(self, folder: Folder, commands: Commands) -> None:
        self._folder, self._commands = folder, commands
        self._written = b""
        self._stops = False

    def write(self, offset: int, data: bytes) -> None:
        self._written = data

    async def drain(self) -> None:
        self._folder.set_problem(names.CTL, None)
        try:
            self._stops |= await self._commands.obey(self._written)
        except KvfsError as error:
            self._folder.set_problem(names.CTL, describe(error))
            raise

    def release(self) -> None:
        if self._stops:  # not before, or its writer's close would fail
            self._commands.stop()


def private(folder: Folder) -> Attributes:
    blank = derived_attributes(folder, 0)
    return blank._replace(access=blank.access._replace(mode=stat.S_IFREG | 0o600))


def overwrite_report(report: Derived, node: Node) -> None:
    if is_control_report(report.name, report.tree.open.content(node)):
        report.tree.remove(node)
    else:
        report.folder.displaced.set_aside(node, report.name)
