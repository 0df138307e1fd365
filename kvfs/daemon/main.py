"""One daemon, from its options to its exit."""

import gc
import logging
import math
import signal
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING

import trio

from kvfs.daemon.cache_dir import CacheDirectory
from kvfs.daemon.config import Config
from kvfs.daemon.memo import Memo
from kvfs.daemon.mounts import prepare_mount_point
from kvfs.daemon.wiring import Wiring, wire_models
from kvfs.engine.engine import Engine
from kvfs.engine.profile import Profile
from kvfs.engine.weights import model_files
from kvfs.errors import CannotStart, KvfsError
from kvfs.files.tree import Tree
from kvfs.fs.operations import Operations
from kvfs.fs.session import Session
from kvfs.models.model import Model
from kvfs.models.preset import Preset
from kvfs.runner.rota import Rota
from kvfs.store.disk import Disk
from kvfs.store.remote import Remote
from kvfs.store.store import Store
from kvfs.tasks import Tasks

if TYPE_CHECKING:  # the HTTP and remote libraries are loaded only when they are used
    from kvfs.http.server import Server

_LAST_UPLOADS_SECONDS = 10
Ready = Callable[[str | None], None]  # takes what the user should know of the default model


def run(config: Config, ready: Ready) -> None:
    """Calls `ready` once the mount answers, and returns after it has been unmounted."""
    Path("/proc/self/comm").write_text("kvfs")  # for top and pgrep, which would say python3
    directory, root = Path(config.directory), Path(config.cache_dir)
    if config.loads_default:
        model_files(config.models[0].settings.model)
    prepare_mount_point(directory, allow_other=config.allow_other)
    if root.is_relative_to(directory):
        raise CannotStart("the cache directory is inside the mount point: choose another")
    with closing(CacheDirectory(root, f"mounted on {directory}")) as cache, ExitStack() as stack:
        server, memo = _server(config), Memo(root)
        disk, parts = Disk(root, page_cache=config.page_cache), []
        for preset in config.models:
            profile = stack.enter_context(closing(Profile(preset.name, preset.settings, memo)))
            parts.append((preset, profile, Engine(profile, disk)))
        # Until all is loaded and frozen: the collector would walk every record again and again.
        gc.disable()
        store = Store(disk, cache.default_quota if config.quota is None else config.quota)
        try:
            trio.run(_Daemon(config, cache, store, server).run, parts, memo, ready)
        except ExceptionGroup as failures:
            if isinstance(first := _first(failures), KvfsError | OSError):
                raise first from None
            raise


class _Daemon:
    def __init__(
        self, config: Config, cache: CacheDirectory, store: Store, server: "Server | None"
    ) -> None:
        self._config, self._cache, self._store, self._server = config, cache, store, server
        self._stop = trio.Event()

    async def run(
        self, parts: list[tuple[Preset, Profile, Engine]], memo: Memo, ready: Ready
    ) -> None:
        config, store, remote = self._config, self._store, _remote(self._config, self._store)
        idle = math.inf if config.sleep_idle_seconds < 0 else config.sleep_idle_seconds
        async with trio.open_nursery() as nursery:
            rota = Rota(nursery, config.models_max or math.inf, idle)
            models = wire_models(parts, store, remote, rota, memo, nursery)
            if config.loads_default:
                await _load(models.default)
            await models.identify_likely_owners()
            tree, tasks = Tree(self._cache.database), Tasks(nursery)
            wiring = Wiring(
                tree, store, remote, models, tasks, self._stop.set, shares_auto=config.remote_auto
            )
            operations = Operations(wiring.root, lambda: (store.quota, store.used_bytes))
            tree.follow(operations.invalidation.follow)
            gc.freeze()
            gc.enable()
            await nursery.start(self._stop_on_signal)
            if remote:
                nursery.start_soon(remote.upload_forever)
            await self._serve(wiring, Session(operations), ready)
            if remote:
                with trio.move_on_after(_LAST_UPLOADS_SECONDS):
                    await remote.drain()
            nursery.cancel_scope.cancel()

    async def _serve(self, wiring: Wiring, session: Session, ready: Ready) -> None:
        config = self._config

        async def serve_files() -> None:
            await session.serve()
            self._stop.set()

        point, source = Path(config.directory), config.models[0].settings.model
        with session.mounted(
            point, source, allow_other=config.allow_other, read_only=config.read_only
        ):
            async with trio.open_nursery() as files:
                files.start_soon(serve_files)
                async with trio.open_nursery() as http:
                    if self._server:
                        served = wiring.conversations, wiring.models, wiring.reports.stats
                        http.start_soon(self._server.serve, *served, self._stop.wait)
                    ready(wiring.models.default.summary()["notice"])
                    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", force=True)
                    await self._stop.wait()
                    self._cache.announce_stopping()
                    await wiring.stop_work()  # while the mount can still tell those who wait
                files.cancel_scope.cancel()
        session.release_files()
        await wiring.close()

    async def _stop_on_signal(self, task_status: trio.TaskStatus[None]) -> None:
        with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
            task_status.started()
            async for _ in signals:
                self._stop.set()


async def _load(model: Model) -> None:
    await model.identify()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(model.runner.wake)
        await model.prompts()


def _server(config: Config) -> "Server | None":
    if config.port is None:
        return None
    from kvfs.http.guard import Admission
    from kvfs.http.server import Server

    admission = Admission(
        config.host, config.api_key, config.allow_other, config.cors_origins or ()
    )
    return Server(config.port, admission)


def _remote(config: Config, store: Store) -> Remote | None:
    if config.remote is None:
        return None
    from kvfs.store.bucket import Bucket

    return Remote(Bucket(config.remote), store, read_only=config.remote_read_only)


def _first(group: ExceptionGroup[Exception]) -> Exception:
    first = group.exceptions[0]
    return _first(first) if isinstance(first, ExceptionGroup) else first
