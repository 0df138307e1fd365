"""The files in /.kvfs."""

import stat

from kvfs.errors import KvfsError, describe
from kvfs.files.tree import Node
from kvfs.inputs import read_text
from kvfs.prefixes import names
from kvfs.prefixes.entries.base import Attributes, Handle, writes
from kvfs.prefixes.entries.derived import Derived, derived_attributes
from kvfs.prefixes.evidence import is_control_report
from kvfs.prefixes.reports import as_json
from kvfs.processes import Caller
from kvfs.sizes import parse_size

_MAX_QUOTA_TEXT = 256


class Control(Derived):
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
        library, reports = self.library, self.library.reports
        match self.name:
            case names.QUOTA:
                return f"{library.services.store.quota}\n".encode()
            case names.STATUS:
                return reports.status(self.folder)
            case names.OVERVIEW:
                requests = [a.job for a in library.conversations.answers if a.job and not a.done]
                return as_json(reports.overview(library.folders.all(), requests), indent=None)
        return as_json(reports.model() if self.name == names.MODEL else reports.stats())

    def overwrite(self, node: Node, caller: Caller) -> None:
        services = self.library.services
        data = services.files.content(node)
        if self.name == names.QUOTA:
            self.set_quota(data)
        elif not is_control_report(self.name, data):
            return self.folder.displaced.set_aside(node, self.name)
        services.tree.remove(node)
        return services.announce(self.folder.directory, self.name)

    def set_quota(self, data: bytes, *, apply: bool = True) -> None:
        store = self.library.services.store
        try:
            quota = parse_size(read_text(data[:_MAX_QUOTA_TEXT], names.QUOTA))
            (store.set_quota if apply else store.check_quota)(quota)
        except KvfsError as error:
            self.folder.report(names.QUOTA, describe(error))
            raise
        self.folder.report(names.QUOTA, None)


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
