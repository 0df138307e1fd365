from contextlib import nullcontext
from unittest.mock import AsyncMock

import pytest
import trio
from hypercorn.events import Closed, RawData
from hypercorn.trio.tcp_server import TCPServer

from kvfs.http.server import _Connection


@pytest.mark.parametrize("kind", [_Connection, TCPServer])
def test_a_reply_that_ends_while_its_connection_closes_is_no_fault(kind):
    """Once hypercorn's own passes too, ours need not mend it."""

    async def race():
        ours, theirs = trio.socket.socketpair()
        connection = kind(None, None, None, {}, trio.SocketStream(ours))
        connection.protocol = AsyncMock()
        with ours, theirs:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(connection.protocol_send, Closed())
                await connection.protocol_send(RawData(b""))

    with pytest.raises(Exception, match="nursery") if kind is TCPServer else nullcontext():
        for _ in range(50):  # trio takes its tasks in a random order
            trio.run(race)
