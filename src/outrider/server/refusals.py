"""Puts the requests that are refused before they reach an engine in the log and the metrics."""

import logging
from collections.abc import Collection

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from outrider.server.metrics import Metrics

COUNTED = "outrider.counted"  # in the scope of a request whose response accounts for itself


class RefusalMiddleware:
    """Middleware that counts error responses. A message or an unknown path may be private, so neither is logged."""

    def __init__(self, app: ASGIApp, metrics: Metrics, paths: Collection[str]) -> None:
        self._app, self._metrics, self._paths = app, metrics, paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def count_and_send(message: Message) -> None:
            if message["type"] == "http.response.start" and message["status"] >= 400 and COUNTED not in scope:
                route = scope["path"] if scope["path"] in self._paths else "other"
                self._metrics.count_request(route, message["status"])
                logging.getLogger(__name__).info("%s %d", route, message["status"])
            await send(message)

        await self._app(scope, receive, count_and_send)
