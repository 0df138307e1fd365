"""Listening."""

import logging
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import hypercorn.trio
import hypercorn.trio.run
import trio
from hypercorn.config import Config
from hypercorn.events import Event
from hypercorn.trio.tcp_server import TCPServer

from kvfs.conversations.auto import Conversations
from kvfs.errors import CannotStart, describe
from kvfs.http.app import Stats, make_app
from kvfs.http.guard import Admission, guarded, is_loopback
from kvfs.models.models import Models


class _Connection(TCPServer):
    """Mends two faults of hypercorn's, both with a client that has gone."""

    async def _read_data(self) -> None:
        await super()._read_data()
        await self.idle_task.stop()  # or it keeps the descriptor for the keep-alive time

    async def protocol_send(self, event: Event) -> None:
        with suppress(trio.BusyResourceError):  # a reply's last write has met the closing
            await super().protocol_send(event)


class Server:
    def __init__(self, port: int, admission: Admission) -> None:
        """Takes the port at once, so that a busy one is known before the model is loaded."""
        self._admission, host = admission, admission.host
        if not (admission.api_key or is_loopback(host)):
            raise CannotStart(f"--host {host} lets other machines in: give an --api-key too")
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            self._socket = socket.create_server((host, port), family=family, backlog=1024)
        except OSError as error:
            raise CannotStart(
                f"cannot listen on {host}:{port} ({describe(error)}): choose another --port"
            ) from None
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    async def serve(
        self,
        conversations: Conversations,
        models: Models,
        stats: Stats,
        stop: Callable[[], Awaitable[None]],
    ) -> None:
        vars(hypercorn.trio.run)["TCPServer"] = _Connection
        config = Config()
        config.bind = [f"fd://{self._socket.detach()}"]
        config.backlog = 1024
        config.graceful_timeout = 1
        config.keep_alive_timeout = 75
        config.errorlog = logging.getLogger("hypercorn")
        routes = make_app(conversations, models, stats)
        app: Any = guarded(routes, self._admission, conversations.note_refusal)
        await hypercorn.trio.serve(app, config, shutdown_trigger=stop, mode="asgi")
