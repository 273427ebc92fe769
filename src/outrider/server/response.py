"""Takes a request from its admission to its last byte, and cancels it if the client hangs up."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import aclosing, contextmanager
from functools import partial
from typing import Any

from fastapi import HTTPException, Response
from starlette.types import Receive, Scope, Send

from outrider.results import Result
from outrider.server.client import ModelClient, Started
from outrider.server.failures import Failure
from outrider.server.metrics import Metrics
from outrider.server.offload import Offload
from outrider.server.protocols.encoding import Encoder, encode_in_parts
from outrider.server.refusals import COUNTED
from outrider.service import Delta, GenerationRequest

KEEP_ALIVE_SECONDS = 5.0
HUNG_UP = 499
_SLICE_BYTES = 256 << 10  # the loop copies what it sends
_STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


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

    media_type: str = "text/event-stream; charset=utf-8"  # of a stream

    def __init__(
        self,
        request: GenerationRequest,
        encoder: Encoder,
        client: ModelClient,
        admission: Admission,
        metrics: Metrics,
        offload: Offload,
    ) -> None:
        super().__init__()
        self._request, self._encoder = request, encoder
        self._client, self._admission, self._metrics, self._offload = client, admission, metrics, offload
        self._turn = asyncio.Lock()  # to use the encoder, and to write
        self._arrived_at = self._sent_at = time.perf_counter()
        self._results: list[Result] = []
        self._is_streaming = self._is_ending = self._is_recorded = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[COUNTED] = True
        try:
            await until_first(self._respond(scope, receive, send), hang_up(receive), self._keep_alive(send))
        finally:
            self._record(scope["path"], HUNG_UP)

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with self._admission.admit(self._request.num_choices):
                await self._run(send)
                self._is_ending = True
                num_tokens = sum(len(r.token_ids) + len(r.prompt_logprobs or ()) for r in self._results)
                data = await self._encode(self._encoder.close if self._is_streaming else self._whole, num_tokens)
            self._record(scope["path"], 200)
        except Exception as error:
            failure = Failure.of(error)
            self._is_ending = True
            self._record(scope["path"], failure.status)
            if not self._is_streaming:
                await failure.response(scope)(scope, receive, send)
                return
            data = self._encoder.fail(failure)
        if not self._is_streaming:
            headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(data))]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
        async with self._turn:
            await self._write(send, data, is_last=True)

    async def _run(self, send: Send) -> None:
        async with aclosing(self._client.run(self._request)) as news:
            async for deltas in news:
                async with self._turn:
                    if isinstance(deltas, Started):
                        data = self._encoder.open(deltas.prompt_tokens)
                        if self._request.streams:
                            headers = [(b"content-type", self.media_type.encode()), *_STREAM_HEADERS]
                            await send({"type": "http.response.start", "status": 200, "headers": headers})
                            self._is_streaming = True
                    else:
                        for result in (delta.result for delta in deltas if delta.result):
                            self._results.append(result)
                            self._metrics.count_result(result, time.perf_counter() - self._arrived_at)
                        # An API may repeat all of a choice at its end.
                        num_tokens = sum(len((delta.result or delta).token_ids) for delta in deltas)
                        num_tokens += sum(len(delta.echo.tokens) for delta in deltas if delta.echo)
                        data = await self._encode(partial(self._add, deltas), num_tokens)
                    if self._is_streaming and data:
                        await self._write(send, data)

    def _add(self, deltas: list[Delta]) -> bytes:
        return b"".join([self._encoder.add(delta) for delta in deltas])

    def _whole(self) -> bytes:
        return encode_in_parts(self._encoder.whole())

    async def _encode(self, work: Callable[[], bytes], num_tokens: int) -> bytes:
        params = self._request.params
        return await self._offload.run(work, num_tokens * (1 + (params.prompt_logprobs or params.logprobs or 0)))

    async def _keep_alive(self, send: Send) -> None:
        """Keeps a silent stream open, as through a queue or a long prefill."""
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS / 2)
            async with self._turn:
                is_silent = time.perf_counter() - self._sent_at >= KEEP_ALIVE_SECONDS / 2
                if self._is_streaming and is_silent and not self._is_ending:
                    await self._write(send, self._encoder.keep_alive())

    async def _write(self, send: Send, data: bytes, *, is_last: bool = False) -> None:
        for start in range(0, len(data) or 1, _SLICE_BYTES):
            end = start + _SLICE_BYTES
            await send(
                {"type": "http.response.body", "body": data[start:end], "more_body": end < len(data) or not is_last}
            )
        self._sent_at = time.perf_counter()

    def _record(self, route: str, status: int) -> None:
        """Counts and logs the first outcome. That precedes the last byte, so whoever has a reply finds it counted."""
        if self._is_recorded:
            return
        self._is_recorded = True
        self._metrics.count_request(route, status)
        line = f"{route} {status} in {time.perf_counter() - self._arrived_at:.2f} s"
        if stats := [result.stats for result in self._results]:
            line += (
                f": {sum(s.prompt_tokens for s in stats)} prompt tokens, {sum(s.cached_tokens for s in stats)} cached; "
                f"{sum(len(r.token_ids) for r in self._results)} new, {sum(s.accepted_tokens for s in stats)} drafted"
            )
        logging.getLogger(__name__).info("%s", line)


async def hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def until_first(*works: Coroutine[Any, Any, None]) -> None:
    tasks = [asyncio.create_task(work) for work in works]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    for task in done:
        task.result()
