"""The daemon's names, which lie over the user's in a directory."""

from kvfs import names
from kvfs.files.tree import Tree
from kvfs.models.models import Models
from kvfs.namespace.commands import Commands
from kvfs.namespace.copying import TOOLS
from kvfs.namespace.docket import Docket
from kvfs.namespace.entries.base import Entry
from kvfs.namespace.entries.chunks import ChunkDirectory
from kvfs.namespace.entries.control import Control, Ctl
from kvfs.namespace.entries.derived import CopiedReport, Derived, Place, Report, SourcelessStatus
from kvfs.namespace.entries.log_file import LogFile
from kvfs.namespace.entries.pending import PendingAnswer
from kvfs.namespace.entries.state_file import StateFile
from kvfs.namespace.entries.text_file import TextFile
from kvfs.namespace.folder import Folder
from kvfs.namespace.folders import Folders
from kvfs.namespace.reports import Reports
from kvfs.prefixes.log import Log
from kvfs.processes import Caller
from kvfs.store.store import Store


class Overlay:
    def __init__(
        self,
        tree: Tree,
        store: Store,
        models: Models,
        folders: Folders,
        docket: Docket,
        reports: Reports,
        commands: Commands,
        log: Log,
    ) -> None:
        self._log = log
        self._tree, self._store, self._models, self._commands = tree, store, models, commands
        self._folders, self._docket, self._reports = folders, docket, reports

    def lookup(self, folder: Folder, name: str, caller: Caller) -> Entry | None:
        """What a caller sees under a name that no file of a user's has."""
        if ask := folder.asks.get(name):
            pending = PendingAnswer(self._folders, self._docket, folder, ask)
            return None if pending.is_hidden_from(caller) else pending
        entry = self.reserved(folder, name)
        if entry is None and name == names.STATUS and folder.sourceless_asks:
            entry = SourcelessStatus(self._place(folder), name, self._reports)
        if name == names.TEXT and folder.live_prefix:  # a copier may be bringing a user's
            is_copier = folder.copy.includes(caller.process.pid)
            entry = None if is_copier else TextFile(self._place(folder))
        if entry is None or not folder.copy.hides_anything:
            return entry
        pid, program = caller.process
        if folder.copy.hides(name, pid):
            return None
        checks = isinstance(entry, Report) and program in TOOLS and folder.copy.includes(pid)
        if checks and (data := folder.displaced.latest(name)) is not None:
            return CopiedReport(self._place(folder), name, data)
        return entry

    def reserved(self, folder: Folder, name: str) -> Derived | ChunkDirectory | None:
        """What has a name here, whether or not it is hidden."""
        if name == names.CTL and folder.is_control:
            return Ctl(self._place(folder), self._commands)
        if name == names.LOG and folder.is_control:
            return LogFile(self._place(folder), self._log)
        if name in names.IN_CONTROL and folder.is_control:
            return Control(self._place(folder), name, self._reports, self._store)
        if name == names.CHUNKS and (folder.prefix or folder.intake):
            return self.chunks(folder)
        if name in names.REPORTS and folder.prefix:
            return Report(self._place(folder), name, self._reports)
        if name == names.STATE and folder.prefix:
            return StateFile(self._place(folder), self._store)
        return None

    def chunks(self, folder: Folder) -> ChunkDirectory:
        return ChunkDirectory(self._place(folder), self._store, self._models)

    def _place(self, folder: Folder) -> Place:
        return Place(self._tree, self._folders, folder)
