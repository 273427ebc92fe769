"""A route's handle on one of several models."""

import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager
from typing import Protocol

from outrider.errors import RequestError
from outrider.server.catalog import Entry, Prepared, Task
from outrider.server.client import EmbedRequest, EngineClient, ModelInfo, PoolingRequest, Started
from outrider.service import Delta, GenerationRequest, Pooled
from outrider.text import Conversation


class Pool(Protocol):
    def lease(
        self, entry: Entry, info: ModelInfo, keep_alive: float | None
    ) -> AbstractAsyncContextManager[EngineClient]: ...

    async def unload(self, entry: Entry) -> None: ...


class OnDemandModel:
    """A `ServedModel` of the pool, for one request."""

    def __init__(self, pool: Pool, entry: Entry, prepared: Prepared, keep_alive: float | None = None) -> None:
        self.model_info, self.card, self.load_seconds = prepared.info, prepared.card, 0.0
        self._pool, self._entry, self._tasks, self._keep_alive = pool, entry, prepared.tasks, keep_alive

    async def load(self) -> None:
        async with self._lease():
            pass

    async def unload(self) -> None:
        await self._pool.unload(self._entry)

    async def run(self, request: GenerationRequest) -> AsyncGenerator[Started | list[Delta], None]:
        self._need("write text")
        async with self._lease() as client, aclosing(client.run(request)) as news:
            async for item in news:
                yield item

    async def pool(self, request: PoolingRequest) -> Pooled:
        self._need("embed" if isinstance(request, EmbedRequest) else "rerank")
        async with self._lease() as client:
            return await client.pool(request)

    async def tokenize(self, prompt: Conversation | str, add_special_tokens: bool = True) -> list[int]:
        async with self._lease() as client:
            return await client.tokenize(prompt, add_special_tokens)

    async def detokenize(self, token_ids: list[int]) -> str:
        async with self._lease() as client:
            return await client.detokenize(token_ids)

    @asynccontextmanager
    async def _lease(self) -> AsyncIterator[EngineClient]:
        asked_at = time.perf_counter()
        async with self._pool.lease(self._entry, self.model_info, self._keep_alive) as client:
            self.load_seconds += time.perf_counter() - asked_at
            yield client

    def _need(self, task: Task) -> None:
        """A request to the wrong kind of model must not cost another model its place."""
        if task not in self._tasks:
            raise RequestError(f"{self.model_info.name} cannot {task}. /v1/models lists what each model can do.")
