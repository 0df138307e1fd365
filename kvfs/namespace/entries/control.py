"""The files in /.kvfs."""

import stat

from kvfs import names
from kvfs.errors import KvfsError, describe
from kvfs.files.node import Node
from kvfs.inputs import read_text
from kvfs.namespace.entries.base import Attributes, Handle, writes
from kvfs.namespace.entries.derived import Derived, Place, derived_attributes
from kvfs.namespace.evidence import is_control_report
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
        # Too slow to build for every stat, and it names everyone's prefixes.
        blank = derived_attributes(self.folder, 0)
        return blank._replace(access=blank.access._replace(mode=stat.S_IFREG | 0o600))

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
        return as_json(reports.model() if self.name == names.MODEL else reports.stats())

    def overwrite(self, node: Node, caller: Caller) -> None:
        data = self.tree.open.content(node)
        if self.name == names.QUOTA:
            self.set_quota(data)
        if self.name == names.QUOTA or is_control_report(self.name, data):
            self.tree.remove(node)
        else:
            self.folder.displaced.set_aside(node, self.name)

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
