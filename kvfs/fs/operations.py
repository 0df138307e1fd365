"""pyfuse3's handlers. Each passes its call on to an entry or an open file."""

import errno
import functools
import itertools
import os
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, ParamSpec, TypeVar

import pyfuse3
from pyfuse3 import EntryAttributes, FileHandleT, FileInfo, InodeT, RequestContext

from kvfs.fs.errnos import errno_for
from kvfs.fs.inodes import Inodes, for_kernel
from kvfs.fs.interrupts import Interrupts
from kvfs.fs.invalidation import Invalidation
from kvfs.names import MAX_NAME_BYTES
from kvfs.namespace.entries.base import Directory, Entry, Handle, Setting, refusal
from kvfs.processes import Caller, is_being_stopped

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_BLOCK = 4096
_FURTHEST_NS = 2**63 - 1  # times are clamped to what the database holds, as other filesystems do


class _Open(NamedTuple):
    handle: Handle
    pid: int


class _Listing(NamedTuple):
    directory: Directory
    names: Sequence[str]
    caller: Caller
    begun: bool = False


def _handler(
    function: Callable[Arguments, Awaitable[Result]],
) -> Callable[Arguments, Coroutine[Any, Any, Result]]:
    """Any exception but `FUSEError` would end the daemon."""

    @functools.wraps(function)
    async def guarded(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        try:
            return await function(*arguments, **keywords)
        except Exception as error:
            raise pyfuse3.FUSEError(errno_for(error)) from None

    return guarded


def _caller(ctx: RequestContext) -> Caller:
    return Caller(ctx.pid, ctx.uid, ctx.gid)


class Operations(pyfuse3.Operations):
    supports_dot_lookup = False

    def __init__(self, root: Directory, space: Callable[[], tuple[int, int]]) -> None:
        """`space` gives the bytes that there are, and those in use."""
        self.inodes = Inodes(root)
        self.invalidation = Invalidation(self.inodes)
        self.interrupts = Interrupts()
        self._space = space
        self._numbers = itertools.count(1)
        self._open: dict[int, _Open] = {}
        self._listings: dict[int, _Listing] = {}

    def release_all(self) -> None:
        """The kernel sends no releases for files that are open when the mount goes."""
        while self._open:
            self._open.popitem()[1].handle.release()

    # Names

    @_handler
    async def lookup(
        self, parent_inode: InodeT, name: bytes, ctx: RequestContext
    ) -> EntryAttributes:
        directory = self.inodes.directory(parent_inode)
        return await self._introduce(directory.existing(os.fsdecode(name), _caller(ctx)))

    async def forget(self, inode_list: Sequence[tuple[InodeT, int]]) -> None:
        for inode, count in inode_list:
            self.inodes.forget(inode, count)

    @_handler
    async def create(
        self, parent_inode: InodeT, name: bytes, mode: int, flags: int, ctx: RequestContext
    ) -> tuple[FileInfo, EntryAttributes]:
        directory = self.inodes.directory(parent_inode)
        caller = _caller(ctx)
        with self.invalidation.known((parent_inode, name)):
            entry, handle = await directory.create(os.fsdecode(name), mode, flags, caller)
        return self._opened(handle, caller), await self._introduce(entry)

    @_handler
    async def mkdir(
        self, parent_inode: InodeT, name: bytes, mode: int, ctx: RequestContext
    ) -> EntryAttributes:
        directory = self.inodes.directory(parent_inode)
        with self.invalidation.known((parent_inode, name)):
            entry = await directory.mkdir(os.fsdecode(name), mode, _caller(ctx))
        return await self._introduce(entry)

    @_handler
    async def symlink(
        self, parent_inode: InodeT, name: bytes, target: bytes, ctx: RequestContext
    ) -> EntryAttributes:
        directory = self.inodes.directory(parent_inode)
        with self.invalidation.known((parent_inode, name)):
            entry = await directory.symlink(os.fsdecode(name), target, _caller(ctx))
        return await self._introduce(entry)

    @_handler
    async def link(
        self, inode: InodeT, new_parent_inode: InodeT, new_name: bytes, ctx: RequestContext
    ) -> EntryAttributes:
        directory = self.inodes.directory(new_parent_inode)
        with self.invalidation.known((new_parent_inode, new_name)):
            entry = await directory.link(self.inodes[inode], os.fsdecode(new_name), _caller(ctx))
        return await self._introduce(entry)

    @_handler
    async def rename(
        self,
        parent_inode_old: InodeT,
        name_old: bytes,
        parent_inode_new: InodeT,
        name_new: bytes,
        flags: int,
        ctx: RequestContext,
    ) -> None:
        if flags & ~pyfuse3.RENAME_NOREPLACE:  # which the kernel has checked
            raise refusal(errno.EINVAL)
        origin, target = map(self.inodes.directory, (parent_inode_old, parent_inode_new))
        known, caller = [(parent_inode_old, name_old)], _caller(ctx)
        # A file's new name may not be one for the kernel to remember.
        if isinstance(origin.lookup(os.fsdecode(name_old), caller), Directory):
            known.append((parent_inode_new, name_new))
        with self.invalidation.known(*known):
            await origin.rename(os.fsdecode(name_old), target, os.fsdecode(name_new), caller)

    @_handler
    async def unlink(self, parent_inode: InodeT, name: bytes, ctx: RequestContext) -> None:
        with self.invalidation.known((parent_inode, name)):
            await self.inodes.directory(parent_inode).remove(os.fsdecode(name), _caller(ctx))

    rmdir = unlink  # the kernel has checked that the call suits the entry

    # Attributes

    @_handler
    async def getattr(self, inode: InodeT, ctx: RequestContext) -> EntryAttributes:
        entry, caller = self.inodes[inode], _caller(ctx)
        if entry.grows:
            with self.interrupts.watching(caller.process.pid):
                await entry.until_sized(caller)
        return for_kernel(inode, await entry.attributes())

    @_handler
    async def setattr(
        self,
        inode: InodeT,
        attr: EntryAttributes,
        fields: pyfuse3.SetattrFields,
        fh: FileHandleT | None,
        ctx: RequestContext,
    ) -> EntryAttributes:
        entry = self.inodes[inode]
        if fields.update_size and fh is not None:
            self._open[fh].handle.truncate(attr.st_size)
        elif fields.update_size:
            handle = await entry.open(os.O_WRONLY, _caller(ctx))
            try:
                handle.truncate(attr.st_size)
                await handle.sync()
            finally:
                handle.release()
        change = Setting(
            attr.st_mode if fields.update_mode else None,
            attr.st_uid if fields.update_uid else None,
            attr.st_gid if fields.update_gid else None,
            max(-_FURTHEST_NS, min(attr.st_mtime_ns, _FURTHEST_NS))
            if fields.update_mtime and not fields.update_size
            else None,
        )
        await entry.change(change, _caller(ctx))
        return for_kernel(inode, await entry.attributes())

    @_handler
    async def readlink(self, inode: InodeT, ctx: RequestContext) -> bytes:
        return await self.inodes[inode].content()

    @_handler
    async def statfs(self, ctx: RequestContext) -> pyfuse3.StatvfsData:
        (total, used), data = self._space(), pyfuse3.StatvfsData()
        data.f_bsize = data.f_frsize = _BLOCK
        data.f_blocks = total // _BLOCK
        data.f_bfree = data.f_bavail = max(total - used, 0) // _BLOCK
        data.f_namemax = MAX_NAME_BYTES
        return data

    # Open files

    @_handler
    async def open(self, inode: InodeT, flags: int, ctx: RequestContext) -> FileInfo:
        caller = _caller(ctx)
        with self.interrupts.watching(caller.process.pid):
            return self._opened(await self.inodes[inode].open(flags, caller), caller)

    @_handler
    async def read(self, fh: FileHandleT, off: int, size: int) -> bytes:
        with self._waiting_on(fh) as handle:
            return await handle.read(off, size)

    @_handler
    async def write(self, fh: FileHandleT, off: int, buf: bytes) -> int:
        with self._waiting_on(fh) as handle:
            handle.write(off, buf)
            await handle.drain()
        return len(buf)

    @_handler
    async def flush(self, fh: FileHandleT) -> None:
        with self._waiting_on(fh) as handle:
            if handle.stream and is_being_stopped(self._open[fh].pid):
                handle.interrupted()  # it was killed between two calls, and is exiting
            await handle.flush()

    @_handler
    async def fsync(self, fh: FileHandleT, datasync: bool) -> None:
        await self._open[fh].handle.sync()

    @_handler
    async def release(self, fh: FileHandleT) -> None:
        self._open.pop(fh).handle.release()

    # Open directories

    @_handler
    async def opendir(self, inode: InodeT, ctx: RequestContext) -> FileHandleT:
        directory, number = self.inodes.directory(inode), FileHandleT(next(self._numbers))
        self._listings[number] = await self._list(directory, _caller(ctx))
        return number

    @_handler
    async def readdir(self, fh: FileHandleT, start_id: int, token: pyfuse3.ReaddirToken) -> None:
        listing = self._listings[fh]
        if listing.begun and start_id == 0:  # rewinddir
            listing = await self._list(listing.directory, listing.caller)
        directory, names, caller, _ = self._listings[fh] = listing._replace(begun=True)
        for position in range(start_id, len(names)):
            if entry := directory.lookup(names[position], caller):
                reply = for_kernel(entry.inode, await entry.attributes())
                name = os.fsencode(names[position])
                if not pyfuse3.readdir_reply(token, name, reply, position + 1):
                    return
                self.inodes.remember(entry)

    @_handler
    async def fsyncdir(self, fh: FileHandleT, datasync: bool) -> None:
        await self._listings[fh].directory.sync()

    @_handler
    async def releasedir(self, fh: FileHandleT) -> None:
        listing = self._listings.pop(fh)
        listing.directory.end_listing(listing.caller)

    async def _list(self, directory: Directory, caller: Caller) -> _Listing:
        with self.interrupts.watching(caller.process.pid):
            return _Listing(directory, await directory.listing(caller), caller)

    async def _introduce(self, entry: Entry) -> EntryAttributes:
        reply = for_kernel(entry.inode, await entry.attributes())
        self.inodes.remember(entry)
        return reply

    def _opened(self, handle: Handle, caller: Caller) -> FileInfo:
        number = FileHandleT(next(self._numbers))
        self._open[number] = _Open(handle, caller.process.pid)
        return FileInfo(
            fh=number, direct_io=handle.direct, keep_cache=False, nonseekable=handle.stream
        )

    @contextmanager
    def _waiting_on(self, fh: int) -> Iterator[Handle]:
        handle, pid = self._open[fh]
        try:
            with self.interrupts.watching(pid):
                yield handle
        except InterruptedError:
            handle.interrupted()
            raise
