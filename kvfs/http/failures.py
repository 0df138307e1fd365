"""The one table from errors to HTTP statuses, and OpenAI's shape for them."""

import logging
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from kvfs import errors

_STATUSES: dict[type, tuple[int, str]] = {
    errors.BadInput: (400, "invalid_request"),
    errors.TooLong: (400, "context_length_exceeded"),
    errors.TooLarge: (413, "request_too_large"),
    errors.Overloaded: (429, "queue_full"),
    errors.Stopped: (503, "stopped"),
    errors.Failed: (500, "generation_failed"),
    errors.CannotStart: (500, "model_failed"),
}
_REFUSALS = {401: "invalid_api_key", 403: "forbidden", 404: "not_found", 405: "method_not_allowed"}


def explain(error: Exception) -> tuple[int, dict[str, Any]]:
    if isinstance(error, HTTPException):
        status, code, message = error.status_code, _REFUSALS[error.status_code], error.detail
    elif known := errors.look_up(_STATUSES, error):
        (status, code), message = known, errors.describe(error)
    else:
        logging.error("an HTTP request failed", exc_info=error)
        status, code, message = 500, "internal_error", errors.UNEXPECTED
    kind = "invalid_request_error" if status < 500 else "server_error"
    return status, {"error": {"message": message, "type": kind, "param": None, "code": code}}


def error_response(error: Exception) -> JSONResponse:
    status, body = explain(error)
    return JSONResponse(body, status, {"Retry-After": "1"} if status == 429 else None)
