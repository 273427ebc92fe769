"""Takes a request for embeddings or scores to its last byte, and cancels it if the client hangs up."""

import logging
import time
from collections.abc import Callable

from fastapi import Response
from starlette.types import Receive, Scope, Send

from outrider.server.client import Json, ModelClient, PoolingRequest
from outrider.server.failures import Failure
from outrider.server.metrics import Metrics
from outrider.server.offload import Offload
from outrider.server.protocols.encoding import encode_in_parts
from outrider.server.refusals import COUNTED
from outrider.server.response import HUNG_UP, Admission, hang_up, until_first
from outrider.service import Pooled


class PoolingResponse(Response):
    """The HTTP response to a request that gives a value for each item. `answer` puts those in the API's shape."""

    def __init__(
        self,
        request: PoolingRequest,
        answer: Callable[[Pooled], Json],
        client: ModelClient,
        admission: Admission,
        metrics: Metrics,
        offload: Offload,
    ) -> None:
        super().__init__()
        self._request, self._answer = request, answer
        self._client, self._admission, self._metrics, self._offload = client, admission, metrics, offload
        self._response: Response | None = None
        self._counts = ""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[COUNTED], arrived_at = True, time.perf_counter()
        try:
            await until_first(self._run(scope), hang_up(receive))
        finally:
            route, status = scope["path"], self._response.status_code if self._response else HUNG_UP
            self._metrics.count_request(route, status)
            seconds = time.perf_counter() - arrived_at
            logging.getLogger(__name__).info("%s %d in %.2f s%s", route, status, seconds, self._counts)
        if self._response:
            await self._response(scope, receive, send)

    async def _run(self, scope: Scope) -> None:
        try:
            with self._admission.admit(1):
                pooled = await self._client.pool(self._request)
                data = await self._offload.run(lambda: encode_in_parts(self._answer(pooled)), pooled.values.size)
        except Exception as error:
            self._response = Failure.of(error).response(scope)
            return
        num_tokens = sum(pooled.token_counts)
        self._metrics.count_prompt_tokens(num_tokens)
        self._counts = f": {len(pooled.values)} items, {num_tokens} tokens, {len(pooled.truncated)} items cut"
        self._response = Response(data, media_type="application/json")
