"""How a route finds the model that a request names, whether the server has one or several."""

import math
from collections.abc import AsyncGenerator
from typing import NamedTuple, Protocol

from outrider.loading.card import ModelCard
from outrider.server.client import EngineClient, EngineLoad, ModelClient, ModelInfo, PoolingRequest, Started
from outrider.service import Delta, GenerationRequest, Pooled
from outrider.text import Conversation


class ServedModel(ModelClient, Protocol):
    """A model that need not be loaded. Each call loads it if need be, and keeps it loaded until the call ends."""

    card: ModelCard
    load_seconds: float  # for which this request has waited for the model

    async def load(self) -> None:
        """Loads it now, with no request."""
        ...

    async def unload(self) -> None:
        """Unloads it now or, if it is answering, when it has done so. A server's only model stays."""
        ...


class LoadedModel(NamedTuple):
    """A model that is in memory."""

    model: ServedModel
    expires_at: float  # in seconds since the epoch, if no request comes. It may be infinite


class ServedModels(Protocol):
    """The models of a server."""

    engine_label: str  # what the keys of `loads` are, as the metrics name that

    @property
    def is_ready(self) -> bool: ...

    @property
    def may_see_images(self) -> bool: ...

    async def get(self, name: str | None, keep_alive: float | None = None) -> ServedModel:
        """The model for a request. It loads nothing, and raises a 404 for a name that is not served.

        `keep_alive` is how many seconds the model stays after the request, in place of the server's own time.
        """
        ...

    async def listed(self) -> list[ServedModel]: ...

    def loaded(self) -> list[LoadedModel]: ...

    async def loads(self) -> dict[int | str, EngineLoad]:
        """The load of each engine that is up: by a replica's number, or by a model's name."""
        ...

    def close(self) -> None:
        """Fails the requests that still run, and flushes the disk cache. It blocks."""
        ...


class OneModel:
    """The `ServedModels` of `outrider serve MODEL`, and its `ServedModel`: always loaded, and it takes any name."""

    engine_label, load_seconds = "replica", 0.0

    def __init__(self, client: EngineClient, name: str | None, card: ModelCard) -> None:
        self.model_info: ModelInfo = client.model_info._replace(name=name or client.model_info.name)
        self.may_see_images = self.model_info.sees_images
        self._client, self.card = client, card.with_vision(self.may_see_images)

    @property
    def is_ready(self) -> bool:
        return self._client.is_ready

    async def get(self, name: str | None, keep_alive: float | None = None) -> ServedModel:
        return self

    async def listed(self) -> list[ServedModel]:
        return [self]

    def loaded(self) -> list[LoadedModel]:
        return [LoadedModel(self, math.inf)]

    async def loads(self) -> dict[int | str, EngineLoad]:
        return dict((await self._client.loads()).items())

    def close(self) -> None:
        self._client.close()

    async def load(self) -> None:
        pass

    async def unload(self) -> None:
        pass

    def run(self, request: GenerationRequest) -> AsyncGenerator[Started | list[Delta], None]:
        return self._client.run(request)

    async def pool(self, request: PoolingRequest) -> Pooled:
        return await self._client.pool(request)

    async def tokenize(self, prompt: Conversation | str, add_special_tokens: bool = True) -> list[int]:
        return await self._client.tokenize(prompt, add_special_tokens)

    async def detokenize(self, token_ids: list[int]) -> str:
        return await self._client.detokenize(token_ids)
