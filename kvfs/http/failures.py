"""The one table from errors to HTTP statuses, and each protocol's shape for them."""

import logging
from typing import Any, NamedTuple, Self

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from kvfs import errors

_STATUSES: dict[type, tuple[int, str]] = {
    errors.BadInput: (400, "invalid_request"),
    errors.Forgotten: (400, "previous_response_not_found"),
    errors.TooLong: (400, "context_length_exceeded"),
    errors.TooLarge: (413, "request_too_large"),
    errors.Overloaded: (429, "queue_full"),
    errors.Stopped: (503, "stopped"),
    errors.Failed: (500, "generation_failed"),
    errors.CannotStart: (500, "model_failed"),
}
_REFUSALS = {401: "invalid_api_key", 403: "forbidden", 404: "not_found", 405: "method_not_allowed"}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class Failure(NamedTuple):
    status: int
    code: str
    message: str
    field: str | None = None

    @classmethod
    def of(cls, error: Exception) -> Self:
        if isinstance(error, HTTPException):
            return cls(error.status_code, _REFUSALS[error.status_code], error.detail)
        if known := errors.look_up(_STATUSES, error):
            field = error.field if isinstance(error, errors.BadInput) else None
            return cls(*known, errors.describe(error), field)
        logging.error("an HTTP request failed", exc_info=error)
        return cls(500, "internal_error", errors.UNEXPECTED)

    def for_openai(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        fields = {"message": self.message, "type": kind, "param": self.field, "code": self.code}
        return {"error": fields}

    def for_anthropic(self) -> dict[str, Any]:
        other = "invalid_request_error" if self.status < 500 else "api_error"
        kind = _ANTHROPIC_TYPES.get(self.status, other)
        return {"type": "error", "error": {"type": kind, "message": self.message}}


def error_response(error: Exception, path: str) -> JSONResponse:
    failure = Failure.of(error)
    body = failure.for_anthropic() if path.startswith("/v1/messages") else failure.for_openai()
    headers = {"Retry-After": "1"} if failure.status == 429 else None
    return JSONResponse(body, failure.status, headers)
