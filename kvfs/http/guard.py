"""Who may call. A web page in the user's browser can reach loopback too, and so can other users.

Both must be kept out: the count of cached tokens lets a caller guess any prompt, token by token.
"""

import hmac
import ipaddress
import os
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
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


class Guard:
    def __init__(self, app: ASGIApp, host: str, api_key: str | None, *, allow_other: bool) -> None:
        self._allow_other = allow_other
        self._app = app
        self._local = is_loopback(host)
        self._api_key = api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and (refusal := self._refusal(Headers(scope=scope), scope)):
            app = error_response(refusal)
        await app(scope, receive, send)

    def _refusal(self, headers: Headers, scope: Scope) -> HTTPException | None:
        # On another address kvfs cannot know its names, and the key keeps pages out instead.
        if self._local and not _names_loopback(f"//{headers.get('host', '')}"):
            return HTTPException(403, "the Host header does not name this machine")
        if "origin" in headers and not _names_loopback(headers["origin"]):
            return HTTPException(403, "requests from other origins are refused")
        if scope["path"] == "/health":
            return None
        if self._api_key is None:
            trusted = os.getuid(), 0, None
            if self._allow_other or owner(scope["client"], scope["server"]) in trusted:
                return None
            return HTTPException(
                403, "this kvfs is another user's: mount it with --allow-other or --api-key"
            )
        scheme, _, key = headers.get("authorization", "").partition(" ")
        matches = hmac.compare_digest(key.encode("latin-1"), self._api_key.encode())
        if not (matches and scheme.lower() == "bearer"):
            return HTTPException(401, "send the mount's --api-key as a Bearer token")
        return None
