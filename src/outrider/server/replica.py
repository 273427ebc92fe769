"""One engine, as a Ray Serve deployment."""

import asyncio
import dataclasses
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

import ray

from outrider import host
from outrider.errors import OutriderError
from outrider.loading import Progress
from outrider.options import EngineOptions
from outrider.server import local_ray
from outrider.server.client import EngineClient, Started, UnavailableError
from outrider.server.failures import Failure
from outrider.server.pooling_worker import open_worker
from outrider.service import Delta, GenerationRequest, open_service


def machine_budget_bytes(options: EngineOptions) -> int:
    return options.memory or host.available_memory_bytes() * 9 // 10


def share_of(options: EngineOptions, num_sharing: int) -> EngineOptions:
    """One replica's options. `threads`, `memory` and `cache_memory` are a machine's, so they are divided."""
    return dataclasses.replace(
        options,
        threads=max(1, (options.threads or host.usable_cores()) // num_sharing),
        memory=max(1, machine_budget_bytes(options) // num_sharing),
        cache_memory=options.cache_memory and max(1, options.cache_memory // num_sharing),
    )


class Replica:
    """A `Worker` in a Ray actor.

    Errors are returned, not raised: Ray would log their messages, which may quote a prompt. The model loads at the
    first call, so that a failure to load is such an error too.
    """

    def __init__(self, model: str, options: EngineOptions, num_cpus: float, is_local: bool) -> None:
        if is_local:
            local_ray.keep_replica_on_loopback()
        node_id = ray.get_runtime_context().get_node_id()
        node_cpus = next(node["Resources"]["CPU"] for node in ray.nodes() if node["NodeID"] == node_id)
        self._model, self._options = model, share_of(options, max(1, int(node_cpus / num_cpus)))
        self._loading: asyncio.Task[EngineClient] | None = None
        self._summary = ""

    async def run(self, request: GenerationRequest) -> AsyncIterator[Started | list[Delta] | Exception]:
        try:
            async with aclosing((await self._worker()).run(request)) as news:
                async for item in news:
                    yield item
        except Exception as error:
            yield _portable(error)

    async def call(self, method: str, *args: object) -> Any:
        try:
            return await getattr(await self._worker(), method)(*args)
        except Exception as error:
            return _portable(error)

    async def describe(self) -> Any:
        try:
            return (await self._worker()).model_info, self._summary
        except OutriderError as error:
            return error

    async def close(self) -> None:
        if self._loading and self._loading.done() and not self._loading.exception():
            await asyncio.to_thread(self._loading.result().close)

    async def _worker(self) -> EngineClient:
        if self._loading is None or (self._loading.done() and self._loading.exception()):
            self._loading = asyncio.create_task(asyncio.to_thread(self._load))
        return await asyncio.shield(self._loading)

    def _load(self) -> EngineClient:
        try:
            service = open_service(self._model, self._options, Progress(False))
        except OutriderError as error:  # to a client, this is no fault of its request
            raise UnavailableError(str(error)) from None
        self._summary = service.summary
        return open_worker(service)


def _portable(error: Exception) -> Exception:
    return error if isinstance(error, OutriderError) else RuntimeError(Failure.of(error).message)
