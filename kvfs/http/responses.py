"""Sending an answer as it is generated. A client that leaves cancels it."""

import trio
from pydantic_core import to_json
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from kvfs.errors import KvfsError
from kvfs.http.failures import error_response, explain
from kvfs.http.requests import Request
from kvfs.http.shapes import Completion, Json

KEEP_ALIVE_SECONDS = 2
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class AnswerResponse(Response):
    def __init__(self, completion: Completion, request: Request) -> None:
        self._completion = completion
        self._answer = completion.answer
        self._request = request

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def until_disconnect(scope: trio.CancelScope) -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            scope.cancel()

        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(until_disconnect, nursery.cancel_scope)
                if self._request.stream:
                    await self._stream(send)
                else:
                    await (await self._whole())(scope, receive, send)
                nursery.cancel_scope.cancel()
        finally:
            self._answer.dismiss()

    async def _whole(self) -> Response:
        try:
            await self._answer.wait()
        except KvfsError as error:
            return error_response(error)
        return JSONResponse(self._completion.whole())

    async def _stream(self, send: Send) -> None:
        async def write(body: bytes, *, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": body, "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        count = 0
        try:
            while True:
                with trio.move_on_after(KEEP_ALIVE_SECONDS) as silence:
                    parts = await self._answer.parts_after(count)
                if silence.cancelled_caught:
                    await write(b": keep-alive\n\n")
                elif parts:
                    count += len(parts)
                    await write(_events(self._completion.chunks(parts)))
                else:
                    break
            apart = bool(self._request.stream_options.include_usage)
            last = self._completion.last_chunks(usage_apart=apart)
        except KvfsError as error:
            last = [explain(error)[1]]
        await write(_events(last) + b"data: [DONE]\n\n", more=False)


def _events(chunks: list[Json]) -> bytes:
    return b"".join(b"data: " + to_json(chunk) + b"\n\n" for chunk in chunks)
