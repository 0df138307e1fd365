"""The routes."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import trio
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from kvfs.conversations.auto import Conversations
from kvfs.errors import BadInput, KvfsError, TooLarge
from kvfs.http.dialects.completions_in import ChatRequest, TextRequest
from kvfs.http.dialects.messages_in import CountRequest, MessageRequest
from kvfs.http.dialects.responses_in import ResponseRequest
from kvfs.http.failures import error_response
from kvfs.http.requests import Body, ChatBody
from kvfs.http.sending import AnswerResponse
from kvfs.models.model import Model
from kvfs.models.models import Models
from kvfs.names import MAX_FILE_BYTES
from kvfs.sizes import MIB, format_size

Shape = TypeVar("Shape", bound=Body)
Stats = Callable[[], dict[str, Any]]

_SMALL_BODY_BYTES = MIB  # takes less time to parse than is worth a thread
_MANY_VALUES = 1_000_000
_GAUGES = {
    "quota_bytes",
    "used_bytes",
    "pending_asks",
    "running_jobs",
    "waiting_jobs",
    "remote_pending_uploads",
}


def make_app(conversations: Conversations, models: Models, stats: Stats) -> Starlette:
    async def chat(shape: type[ChatBody], http: HttpRequest) -> Response:
        body = await _read(http, shape)
        model = models.serving(body.model)
        answer = await conversations.chat(model, body.chat, body.options)
        return AnswerResponse(body.writer(answer, body.model or model.name), stream=body.stream)

    async def complete(http: HttpRequest) -> Response:
        body = await _read(http, TextRequest)
        model = models.serving(body.model)
        answer = await conversations.complete(model, body.prompt, body.options)
        return AnswerResponse(body.writer(answer, body.model or model.name), stream=body.stream)

    async def count(http: HttpRequest) -> Response:
        body = await _read(http, CountRequest)
        tokens = await conversations.count(models.serving(body.model), body.chat)
        return JSONResponse({"input_tokens": tokens})

    async def all_models(http: HttpRequest) -> Response:
        listed = dict.fromkeys([models.default, *models])
        return JSONResponse({"object": "list", "data": [await _entry(model) for model in listed]})

    async def one_model(http: HttpRequest) -> Response:
        return JSONResponse(await _entry(models.serving(http.path_params["name"])))

    async def health(http: HttpRequest) -> Response:
        return JSONResponse({"status": "ok"})

    async def metrics(http: HttpRequest) -> Response:
        return PlainTextResponse(_prometheus(stats()))

    async def refuse(http: HttpRequest, error: Exception) -> Response:
        conversations.note_refusal(error)
        return error_response(error, http.scope["path"])

    async def ignore(http: HttpRequest, error: Exception) -> Response:
        return Response(status_code=400)

    routes = [
        Route("/v1/chat/completions", partial(chat, ChatRequest), methods=["POST"]),
        Route("/v1/messages", partial(chat, MessageRequest), methods=["POST"]),
        Route("/v1/messages/count_tokens", count, methods=["POST"]),
        Route("/v1/responses", partial(chat, ResponseRequest), methods=["POST"]),
        Route("/v1/completions", complete, methods=["POST"]),
        Route("/v1/models", all_models),
        Route("/v1/models/{name:path}", one_model),
        Route("/health", health),
        Route("/metrics", metrics),
    ]
    handlers: dict[Any, Any] = dict.fromkeys([KvfsError, HTTPException, Exception], refuse)
    return Starlette(routes=routes, exception_handlers=handlers | {ClientDisconnect: ignore})


async def _read(http: HttpRequest, shape: type[Shape]) -> Shape:
    too_large = TooLarge(f"a request may hold at most {format_size(MAX_FILE_BYTES)}")
    if int(http.headers.get("content-length", 0)) > MAX_FILE_BYTES:
        raise too_large
    body = bytearray()
    async for piece in http.stream():
        body += piece
        if len(body) > MAX_FILE_BYTES:
            raise too_large
    if len(body) < _SMALL_BODY_BYTES:
        return shape.parse(bytes(body))
    if body.count(b",") > _MANY_VALUES:
        name = f"{shape.__module__}:{shape.__name__}"
        command = [sys.executable, "-P", "-m", "kvfs.http.screening", name]
        if fault := (await trio.run_process(command, stdin=body, capture_stdout=True)).stdout:
            raise BadInput(fault.decode())
    return await trio.to_thread.run_sync(shape.parse, bytes(body))


async def _entry(model: Model) -> dict[str, Any]:
    entry = {"id": model.name, "object": "model", "created": 0, "owned_by": "kvfs"}
    return entry | {"context_length": await model.context_size()}


def _prometheus(stats: dict[str, Any]) -> str:
    lines = []
    for name, value in stats.items():
        if "pid" not in name.split("_"):
            kind, suffix = ("gauge", "") if name in _GAUGES else ("counter", "_total")
            lines += [f"# TYPE kvfs_{name}{suffix} {kind}\n", f"kvfs_{name}{suffix} {value}\n"]
    return "".join(lines)
