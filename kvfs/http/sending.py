"""Sending an answer as it is generated. A client that leaves cancels it."""

from itertools import chain

import trio
from pydantic_core import to_json
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from kvfs.errors import KvfsError
from kvfs.http.failures import Failure, error_response
from kvfs.http.writing import Events, Json, Writer, merged

KEEP_ALIVE_SECONDS = 2
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class AnswerResponse(Response):
    def __init__(self, writer: Writer, *, stream: bool) -> None:
        self._writer, self._answer, self._streams = writer, writer.answer, stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def until_disconnect(scope: trio.CancelScope) -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            scope.cancel()

        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(until_disconnect, nursery.cancel_scope)
                if self._streams:
                    await self._stream(send)
                else:
                    await (await self._whole(scope["path"]))(scope, receive, send)
                nursery.cancel_scope.cancel()
        finally:
            self._answer.dismiss()

    async def _whole(self, path: str) -> Response:
        try:
            await self._answer.wait()
        except KvfsError as error:
            return error_response(error, path)
        return JSONResponse(self._writer.whole())

    async def _stream(self, send: Send) -> None:
        # It is run with the first events, by when it is known how much was cached.
        writer, beginning = self._writer, self._writer.begin()

        async def write(events: Events, farewell: bytes | None = None) -> bool:
            body = b"".join(map(_framed, chain(beginning, events))) + (farewell or b"")
            await send({"type": "http.response.body", "body": body, "more_body": farewell is None})
            return bool(body)

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        count, spoke = 0, trio.current_time()
        try:
            while True:
                with trio.move_on_at(spoke + KEEP_ALIVE_SECONDS) as silence:
                    parts = await self._answer.parts_after(count)
                if silence.cancelled_caught:
                    events = writer.wait()
                elif parts:
                    count += len(parts)
                    events = chain.from_iterable(map(writer.write, merged(parts)))
                else:
                    break
                spoke = trio.current_time() if await write(events) else spoke
            events = writer.end()
        except KvfsError as error:
            events = writer.fail(Failure.of(error))
        await write(events, writer.farewell)


def _framed(event: Json) -> bytes:
    name = f"event: {event['type']}\n" if "type" in event else ""
    return name.encode() + b"data: " + to_json(event) + b"\n\n"
