"""The worker for a model that only embeds or reranks."""

import asyncio
from collections.abc import AsyncGenerator

from outrider.errors import RequestError
from outrider.server.client import EngineLoad, ModelInfo, PoolingRequest, Started
from outrider.server.pooler import MOST_RUNNING, Pooler
from outrider.server.worker import MOST_COUNTED_TOKENS, Worker
from outrider.service import Delta, GenerationRequest, Pooled, PoolingService, Service
from outrider.service.opening import cannot_generate
from outrider.text import Conversation
from outrider.text.overflow import TooManyTokens
from outrider.text.prompt_builder import check_ids


def open_worker(service: Service | PoolingService) -> "Worker | PoolingWorker":
    return Worker(service) if isinstance(service, Service) else PoolingWorker(service)


class PoolingWorker:
    """An `EngineClient` in this process, which writes no text."""

    def __init__(self, service: PoolingService) -> None:
        self.model_info = ModelInfo(service.name, service.max_context, MOST_RUNNING, False, service.plan.total_bytes)
        self._service, self._pooler = service, Pooler(service)

    @property
    def is_ready(self) -> bool:
        return not self._pooler.is_closed

    def close(self) -> None:
        self._pooler.is_closed = True
        self._service.close()

    def run(self, request: GenerationRequest) -> AsyncGenerator[Started | list[Delta], None]:
        raise cannot_generate(self._service)

    async def pool(self, request: PoolingRequest) -> Pooled:
        return await self._pooler.pool(request)

    async def tokenize(self, prompt: Conversation | str, add_special_tokens: bool = True) -> list[int]:
        if not isinstance(prompt, str):
            raise cannot_generate(self._service)
        encode, most = self._service.tokenizer.encode, MOST_COUNTED_TOKENS
        try:
            return await asyncio.to_thread(encode, prompt, add_special_tokens=add_special_tokens, most_tokens=most)
        except TooManyTokens:
            raise RequestError(f"The prompt has more than {most:,} tokens.") from None

    async def detokenize(self, token_ids: list[int]) -> str:
        tokenizer, expected = self._service.tokenizer, "tokens must be token ids"
        return await asyncio.to_thread(lambda: tokenizer.decode(check_ids(token_ids, tokenizer.size, expected)))

    async def loads(self) -> dict[int, EngineLoad]:
        """Each request counts as a sequence. There is no state to count."""
        running = min(self._pooler.num_requests, MOST_RUNNING)
        return {0: EngineLoad(running, self._pooler.num_requests - running, MOST_RUNNING)} if self.is_ready else {}
