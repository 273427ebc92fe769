"""Runs requests for embeddings and scores, for an event loop that it never blocks."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from threading import Event

from outrider.checks import shown
from outrider.errors import OutriderError, RequestError
from outrider.server import cl100k_base
from outrider.server.client import EmbedRequest, PoolingRequest, RerankRequest, UnavailableError
from outrider.service import Pooled, PoolingService, Service, need_pooling
from outrider.text import Tokenizer

MOST_RUNNING = 16  # requests take turns, so a query need not wait for the whole of a big one
_OWN_IDS = """Send texts, or "tokenizer": "model" if the ids are this model's."""


class Pooler:
    """A worker's half that embeds and reranks. Cancelling `pool` cancels its request."""

    def __init__(self, service: Service | PoolingService) -> None:
        self.is_closed = False
        self.num_requests = 0
        self._service = service
        self._threads = ThreadPoolExecutor(MOST_RUNNING, "outrider-items")

    async def pool(self, request: PoolingRequest) -> Pooled:
        cancelled = Event()
        self.num_requests += 1
        try:
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._threads, run_pooling, self._service, request, cancelled)
        except OutriderError:
            if self.is_closed:
                raise UnavailableError("The server is shutting down.") from None
            raise
        finally:
            self.num_requests -= 1
            cancelled.set()


def run_pooling(service: Service | PoolingService, request: PoolingRequest, cancelled: Event | None = None) -> Pooled:
    """Embeds or reranks on this thread."""
    model = need_pooling(service)
    if isinstance(request, RerankRequest):
        return model.rerank(request.query, request.documents, truncate=request.truncate, cancelled=cancelled)
    return model.embed(
        _read_items(request, model.tokenizer),
        truncate=request.truncate,
        dimensions=request.dimensions,
        prompt_name=request.prompt_name,
        cancelled=cancelled,
    )


def _read_items(request: EmbedRequest, tokenizer: Tokenizer) -> list[str | list[int]]:
    """The items as the model takes them. Ids are OpenAI's, as in its API, unless the request says otherwise."""
    if request.tokenizer == "model":
        return request.items
    frame = tokenizer.encode("")  # such as BERT's [CLS] and [SEP]

    def as_text(token_ids: list[int], where: str) -> str:
        if request.tokenizer is None and len(frame) > 1 and token_ids[:1] + token_ids[-1:] == [frame[0], frame[-1]]:
            raise RequestError(f"{where} looks like this model's token ids, and not OpenAI's. {_OWN_IDS}")
        try:
            return cl100k_base.decode(token_ids)
        except KeyError as error:
            raise RequestError(f"{where} has {shown(error.args[0])}, which is no id of OpenAI's. {_OWN_IDS}") from None

    return [item if isinstance(item, str) else as_text(item, f"input[{i}]") for i, item in enumerate(request.items)]
