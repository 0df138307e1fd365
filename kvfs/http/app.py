"""The routes."""

import sys
from collections.abc import Callable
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
from kvfs.http.failures import error_response
from kvfs.http.requests import ChatRequest, CompletionRequest, Request
from kvfs.http.responses import AnswerResponse
from kvfs.http.shapes import ChatCompletion, Completion
from kvfs.models.model import Model
from kvfs.models.models import Models
from kvfs.names import MAX_FILE_BYTES
from kvfs.sizes import MIB, format_size

Body = TypeVar("Body", bound=Request)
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
    async def chat(http: HttpRequest) -> Response:
        request = await _read(http, ChatRequest)
        model, conversation = models.serving(request.model), request.conversation()
        options, use = request.options(model.sampling), request.tool_use()
        answer = await conversations.chat(model, conversation, options, use)
        return AnswerResponse(ChatCompletion(answer, request.model or model.name), request)

    async def complete(http: HttpRequest) -> Response:
        request = await _read(http, CompletionRequest)
        model = models.serving(request.model)
        answer = await conversations.complete(
            model, request.prompt, request.options(model.sampling)
        )
        return AnswerResponse(Completion(answer, request.model or model.name), request)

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
        return error_response(error)

    async def ignore(http: HttpRequest, error: Exception) -> Response:
        return Response(status_code=400)

    routes = [
        Route("/v1/chat/completions", chat, methods=["POST"]),
        Route("/v1/completions", complete, methods=["POST"]),
        Route("/v1/models", all_models),
        Route("/v1/models/{name:path}", one_model),
        Route("/health", health),
        Route("/metrics", metrics),
    ]
    handlers: dict[Any, Any] = dict.fromkeys([KvfsError, HTTPException, Exception], refuse)
    return Starlette(routes=routes, exception_handlers=handlers | {ClientDisconnect: ignore})


async def _read(http: HttpRequest, shape: type[Body]) -> Body:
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
        command = [sys.executable, "-P", "-m", "kvfs.http.screening", shape.__name__]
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
