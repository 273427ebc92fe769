"""Takes a request from its admission to its last byte, and cancels it if the client hangs up."""

import asyncio
import logging
import time
from collections.abc import Coroutine, Iterator
from contextlib import aclosing, contextmanager
from typing import Any

from fastapi import HTTPException, Response
from starlette.types import Receive, Scope, Send

from outrider.results import Result
from outrider.server.client import EngineClient, Started
from outrider.server.failures import Failure
from outrider.server.metrics import Metrics
from outrider.server.protocols.encoding import Encoder, encode
from outrider.service import GenerationRequest

KEEP_ALIVE_SECONDS = 5.0
_HUNG_UP = 499
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Admission:
    """Bounds the sequences in progress. An idle server takes any one request, however many choices it has."""

    def __init__(self, limit: int) -> None:
        self._limit, self._taken = limit, 0

    @contextmanager
    def admit(self, count: int) -> Iterator[None]:
        if self._taken and self._taken + count > self._limit:
            message = f"The queue is full, with {self._taken} in progress. Retry soon, or raise --max-queue."
            raise HTTPException(429, message, {"Retry-After": "1"})
        self._taken += count
        try:
            yield
        finally:
            self._taken -= count


class GenerationResponse(Response):
    """The HTTP response to a request that generates, streamed or whole.

    No header is sent until the request has passed its checks, so a stream's mistakes get a status too.
    """

    def __init__(
        self, request: GenerationRequest, encoder: Encoder, client: EngineClient, admission: Admission, metrics: Metrics
    ) -> None:
        super().__init__()
        self._request, self._encoder = request, encoder
        self._client, self._admission, self._metrics = client, admission, metrics
        self._arrived_at = self._sent_at = time.perf_counter()
        self._results: list[Result] = []
        self._is_streaming = False
        self._status = _HUNG_UP

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await _until_first(self._respond(scope, receive, send), _hang_up(receive), self._keep_alive(send))
        finally:
            self._metrics.count_request(scope["path"], self._status)
            self._log(scope["path"])

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with self._admission.admit(self._request.num_choices):
                await self._run(send)
        except Exception as error:
            failure = Failure.of(error)
            self._status = failure.status
            if self._is_streaming:
                await self._write(send, self._encoder.fail(failure), is_last=True)
            else:
                await failure.response(scope)(scope, receive, send)
            return
        self._status = 200
        if self._is_streaming:
            await self._write(send, self._encoder.close(), is_last=True)
        else:
            await Response(encode(self._encoder.whole()), media_type="application/json")(scope, receive, send)

    async def _run(self, send: Send) -> None:
        async with aclosing(self._client.run(self._request)) as news:
            async for deltas in news:
                if isinstance(deltas, Started):
                    data = self._encoder.open(deltas.prompt_tokens)
                    if self._request.streams:
                        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                        self._is_streaming = True
                else:
                    data = b"".join(map(self._encoder.add, deltas))
                    for result in (delta.result for delta in deltas if delta.result):
                        self._results.append(result)
                        self._metrics.count_result(result, time.perf_counter() - self._arrived_at)
                if self._is_streaming and data:
                    await self._write(send, data)

    async def _keep_alive(self, send: Send) -> None:
        """Keeps a silent stream open, as through a queue or a long prefill."""
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS / 2)
            if self._is_streaming and time.perf_counter() - self._sent_at >= KEEP_ALIVE_SECONDS / 2:
                await self._write(send, self._encoder.keep_alive())

    async def _write(self, send: Send, data: bytes, *, is_last: bool = False) -> None:
        self._sent_at, self._is_streaming = time.perf_counter(), not is_last
        await send({"type": "http.response.body", "body": data, "more_body": not is_last})

    def _log(self, route: str) -> None:
        line = f"{route} {self._status} in {time.perf_counter() - self._arrived_at:.2f} s"
        if stats := [result.stats for result in self._results]:
            line += (
                f": {sum(s.prompt_tokens for s in stats)} prompt tokens, {sum(s.cached_tokens for s in stats)} cached; "
                f"{sum(len(r.token_ids) for r in self._results)} new, {sum(s.accepted_tokens for s in stats)} drafted"
            )
        logging.getLogger(__name__).info("%s", line)


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _until_first(*works: Coroutine[Any, Any, None]) -> None:
    tasks = [asyncio.create_task(work) for work in works]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    for task in done:
        task.result()
