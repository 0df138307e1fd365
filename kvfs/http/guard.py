"""Who may call. A web page in the user's browser can reach loopback too, and so can other users.

Both must be kept out: the count of cached tokens lets a caller guess any prompt, token by token.
"""

import hmac
import ipaddress
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from kvfs.http.failures import error_response
from kvfs.http.peers import owner


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _names_loopback(url: str) -> bool:
    try:
        return is_loopback(urlsplit(url).hostname or "")
    except ValueError:
        return False


class Admission(NamedTuple):
    host: str
    api_key: str | None
    allow_other: bool
    origins: Sequence[str]  # of the web and desktop apps that may call


def guarded(app: ASGIApp, admission: Admission, note: Callable[[Exception], None]) -> ASGIApp:
    """A browser asks leave first, and sends no key with that question."""
    return CORSMiddleware(
        _Guard(app, admission, note),
        allow_origins=admission.origins,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        allow_private_network=True,
    )


class _Guard:
    def __init__(
        self, app: ASGIApp, admission: Admission, note: Callable[[Exception], None]
    ) -> None:
        self._note = note
        host, self._api_key, self._allow_other, self._origins = admission
        self._app, self._local = app, is_loopback(host)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and (refusal := self._refusal(Headers(scope=scope), scope)):
            self._note(refusal)
            app = error_response(refusal, scope["path"])
        await app(scope, receive, send)

    def _refusal(self, headers: Headers, scope: Scope) -> HTTPException | None:
        # On another address kvfs cannot know its names, and the key keeps pages out instead.
        if self._local and not _names_loopback(f"//{headers.get('host', '')}"):
            return HTTPException(403, "the Host header does not name this machine")
        origin = headers.get("origin")
        if not (origin is None or origin in self._origins or _names_loopback(origin)):
            return HTTPException(403, "requests from other origins need --cors-origins")
        if scope["path"] == "/health":
            return None
        if not self._api_key:
            trusted = os.getuid(), 0, None
            if self._allow_other or owner(scope["client"], scope["server"]) in trusted:
                return None
            return HTTPException(
                403, "this kvfs is another user's: mount it with --allow-other or --api-key"
            )
        scheme, _, token = headers.get("authorization", "").partition(" ")
        keys = token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        if any(hmac.compare_digest(key.encode("latin-1"), self._api_key.encode()) for key in keys):
            return None
        return HTTPException(401, "send the mount's --api-key as a Bearer token, or as x-api-key")
