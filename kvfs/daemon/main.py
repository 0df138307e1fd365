"""One daemon, from its options to its exit."""

import gc
import logging
import signal
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING

import trio

from kvfs.chat.template import Template
from kvfs.daemon.cache_dir import CacheDirectory
from kvfs.daemon.config import Config
from kvfs.daemon.mounts import prepare_mount_point
from kvfs.daemon.wiring import Wiring
from kvfs.engine.engine import Engine
from kvfs.engine.weights import model_files
from kvfs.errors import CannotStart, KvfsError
from kvfs.files.tree import Tree
from kvfs.fs.operations import Operations
from kvfs.fs.session import Session
from kvfs.inputs import read_text
from kvfs.models.model import Model
from kvfs.runner.runner import open_runner
from kvfs.store.disk import Disk
from kvfs.store.keys import Fingerprint
from kvfs.store.remote import Remote
from kvfs.store.store import Store
from kvfs.tasks import Tasks

if TYPE_CHECKING:  # the HTTP and remote libraries are loaded only when they are used
    from kvfs.http.server import Server

_LAST_UPLOADS_SECONDS = 10


def run(config: Config, ready: Callable[[], None]) -> None:
    """Calls `ready` once the mount answers, and returns after it has been unmounted."""
    Path("/proc/self/comm").write_text("kvfs")  # for top and pgrep, which would say python3
    directory, root = Path(config.directory), Path(config.cache_dir)
    model_files(config.engine.model)
    prepare_mount_point(directory, allow_other=config.allow_other)
    if root.is_relative_to(directory):
        raise CannotStart("the cache directory is inside the mount point: choose another")
    with ExitStack() as stack:
        cache = stack.enter_context(closing(CacheDirectory(root, f"mounted on {directory}")))
        server = _server(config)
        memo = cache.read_memo()
        disk = Disk(root, page_cache=config.page_cache)
        engine = stack.enter_context(closing(Engine(config.engine, disk, memo)))
        cache.write_memo(memo)
        template = _template(config, engine)
        quota = cache.default_quota if config.quota is None else config.quota
        # Until all is loaded and frozen: the collector would walk every record again and again.
        gc.disable()
        store = Store(disk, quota)
        daemon = _Daemon(config, cache, engine, template, store, server)
        try:
            trio.run(daemon.run, ready)
        except ExceptionGroup as failures:
            if isinstance(first := _first(failures), KvfsError | OSError):
                raise first from None
            raise


class _Daemon:
    def __init__(
        self,
        config: Config,
        cache: CacheDirectory,
        engine: Engine,
        template: Template | None,
        store: Store,
        server: "Server | None",
    ) -> None:
        self._config = config
        self._cache = cache
        self._engine = engine
        self._template = template
        self._store = store
        self._server = server
        self._remote = _remote(config, store, engine.fingerprint)
        self._stop = trio.Event()

    async def run(self, ready: Callable[[], None]) -> None:
        store, remote = self._store, self._remote
        async with open_runner(self._engine, store, remote) as runner, trio.open_nursery() as tasks:
            shares_auto, tree = self._config.remote_auto, Tree(self._cache.database)
            model = Model(self._engine, runner, self._template, remote, shares_auto=shares_auto)
            wiring = Wiring(tree, store, model, Tasks(tasks))
            operations = Operations(wiring.root, lambda: (store.quota, store.used_bytes))
            tree.follow(operations.invalidation.follow)
            gc.freeze()
            gc.enable()
            await tasks.start(self._stop_on_signal)
            if remote:
                tasks.start_soon(remote.upload_forever)
            await self._serve(wiring, Session(operations), ready)
            if remote:
                with trio.move_on_after(_LAST_UPLOADS_SECONDS):
                    await remote.drain()
            tasks.cancel_scope.cancel()

    async def _serve(self, wiring: Wiring, session: Session, ready: Callable[[], None]) -> None:
        config = self._config

        async def serve_files() -> None:
            await session.serve()
            self._stop.set()

        point, source = Path(config.directory), config.engine.model
        with session.mounted(
            point, source, allow_other=config.allow_other, read_only=config.read_only
        ):
            async with trio.open_nursery() as files:
                files.start_soon(serve_files)
                async with trio.open_nursery() as http:
                    if self._server:
                        served = wiring.conversations, wiring.reports
                        http.start_soon(self._server.serve, *served, self._stop.wait)
                    ready()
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


def _server(config: Config) -> "Server | None":
    if config.port is None:
        return None
    from kvfs.http.server import Server

    return Server(config.host, config.port, config.api_key, allow_other=config.allow_other)


def _remote(config: Config, store: Store, fingerprint: Fingerprint) -> Remote | None:
    if config.remote is None:
        return None
    from kvfs.store.bucket import Bucket

    bucket = Bucket(config.remote, fingerprint)
    return Remote(bucket, store, read_only=config.remote_read_only)


def _template(config: Config, engine: Engine) -> Template | None:
    vocabulary, source = engine.vocabulary, engine.model.chat_template
    if path := config.chat_template_file:
        source = read_text(Path(path).read_bytes(), path)
    if source is None:
        return None
    template = Template(
        source, vocabulary.control_pattern, vocabulary.bos_text, vocabulary.eos_text
    )
    if path:
        template.compile()
    return template


def _first(group: ExceptionGroup[Exception]) -> Exception:
    first = group.exceptions[0]
    return _first(first) if isinstance(first, ExceptionGroup) else first
