"""Decides who may call the server, before a body is read."""

import re
import secrets

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from outrider.checks import shown
from outrider.server.failures import Failure
from outrider.server.options import ServerOptions, is_loopback

_PUBLIC = re.compile(r"/|/health|/page/(?:\w+/)*[\w.-]+")


class AccessMiddleware:
    """Middleware that checks a request's host, origin and API key.

    Any web page can send a request to loopback, and read the answer if its own name is made to resolve there.
    """

    def __init__(self, app: ASGIApp, options: ServerOptions, on_loopback: bool) -> None:
        self._app, self._options, self._on_loopback = app, options, on_loopback

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        failure = self._check_source(headers) or self._check_key(scope["path"], headers)
        await (failure.response(scope) if failure else self._app)(scope, receive, send)

    def _check_source(self, headers: Headers) -> Failure | None:
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin", "").lower()
        name = re.sub(r":\d*$", "", host).strip("[]")
        is_own_name = is_loopback(name) or name == self._options.host.lower()
        if self._on_loopback and not is_own_name and not {name, "*"} & set(self._options.allow_host):
            return Failure(403, f"The host {shown(name)} is not a name of this server. Add it with --allow-host.")
        is_own_page = origin in ("", f"http://{host}", f"https://{host}")
        if not is_own_page and not {origin, "*"} & set(self._options.allow_origin):
            return Failure(403, f"The origin {shown(origin)} may not call this server. Add it with --allow-origin.")
        return None

    def _check_key(self, path: str, headers: Headers) -> Failure | None:
        key = self._options.api_key
        if key is None or _PUBLIC.fullmatch(path):
            return None
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        if any(secrets.compare_digest(text.encode(), key.encode()) for text in given):
            return None
        message = "The API key is wrong." if any(given) else "Send the API key, as a bearer token or as x-api-key."
        return Failure(401, message, headers={"WWW-Authenticate": "Bearer"})
