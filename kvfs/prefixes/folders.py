"""Every directory's `Folder`, and the passing of time for those that are changing."""

from kvfs.files.tree import Node
from kvfs.prefixes.folder import Folder
from kvfs.prefixes.prefix import Prefix
from kvfs.prefixes.services import Services
from kvfs.prefixes.visitors import Copier


class Folders:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._folders: dict[Node, Folder] = {}
        self._restless: set[Folder] = set()
        # By pid. A copy's folders are left alone until it ends, since it may make thousands.
        self._copies: dict[int, tuple[Copier, set[Folder]]] = {}
        notes = services.tree.stored_notes()
        for node in list(services.tree.root.walk()):
            if node.is_directory:
                self[node].refresh(notes.get(node.id, b""))
                if node.id in notes and self[node].prefix is None:
                    services.tree.annotate(node, bytes)  # its source went just before a crash

    def __getitem__(self, directory: Node) -> Folder:
        folder = self._folders.get(directory) or Folder(self._services, directory)
        if directory.exists:
            self._folders[directory] = folder
        return folder

    def all(self) -> list[Folder]:
        return list(self._folders.values())

    def prefixes_in(self, directory: Node) -> list[Prefix]:
        folders = filter(None, map(self._folders.get, directory.walk()))
        return [prefix for folder in folders if (prefix := folder.live_prefix)]

    def changed(self, directory: Node) -> Folder:
        """Call after any change to a directory's names or to its source."""
        folder = self[directory]
        folder.refresh()
        self._restless.add(folder)
        return folder

    def remove(self, directory: Node) -> None:
        """Remove an empty directory, with what a prefix in it still held."""
        folder = self[directory]
        folder.discard()
        self._restless.discard(folder)
        del self._folders[directory]
        self._services.tree.remove(directory)

    def copying(self, folder: Folder, pid: int) -> None:
        """A process has shown that it is copying a prefix into this folder."""
        copier, folders = self._copies.setdefault(pid, (Copier(pid), set()))
        copier.stir()
        folders.add(folder)
        if folder.visitors.copier is not copier:
            folder.visitors.copier, folder.visitors.copier_sees = copier, None

    def stir(self, pid: int) -> None:
        if pid in self._copies:
            self._copies[pid][0].stir()

    def tick(self) -> None:
        self._restless = {folder for folder in self._restless if not folder.rest()}
        for pid, (copier, folders) in list(self._copies.items()):
            if copier.finished:
                for folder in [folder for folder in folders if not folder.being_written]:
                    if folder.visitors.copier is copier:
                        folder.complete_copy()
                    folders.remove(folder)
                    self._restless.add(folder)
                if not folders:
                    del self._copies[pid]

    async def wind_up(self) -> None:
        """At shutdown, record the keys of every changed source so that its state is kept."""
        for folder in self._restless.union(*(folders for _, folders in self._copies.values())):
            await folder.take_in()
            if folder.live_prefix:
                folder.live_prefix.forget_old_text()
            else:
                folder.discard()
        for folder in self._folders.values():
            folder.close_intake()
