"""What the HTTP routes need of an engine, whether it is in this process or in replicas."""

from collections.abc import AsyncGenerator
from typing import Any, NamedTuple, Protocol

from outrider.errors import OutriderError
from outrider.loading.memory_plan import MemoryPlan
from outrider.service import Delta, GenerationRequest, Pooled
from outrider.text import Conversation

Json = dict[str, Any]


class UnavailableError(OutriderError):
    """No engine can serve the request now, through no fault of its own."""


class Started(NamedTuple):
    """The sign that a request has passed every check."""

    prompt_tokens: int


class EmbedRequest(NamedTuple):
    """A request for a vector from each item."""

    items: list[str | list[int]]
    tokenizer: str | None  # whose ids the lists hold, if the client has said
    truncate: bool
    dimensions: int | None
    prompt_name: str | None


class RerankRequest(NamedTuple):
    """A request for a score for each document."""

    query: str
    documents: list[str]
    truncate: bool


PoolingRequest = EmbedRequest | RerankRequest


class ModelInfo(NamedTuple):
    """The served model, and how much its engines take."""

    name: str
    max_context: int
    max_seqs: int
    sees_images: bool = False
    memory_bytes: int = 0  # the most that it takes of the host's
    gpu_bytes: int = 0
    capabilities: tuple[str, ...] = ()  # its card's, where a request has a choice of models

    @classmethod
    def of(cls, name: str, plan: MemoryPlan) -> "ModelInfo":
        capacity, sees_images = plan.capacity, not isinstance(plan.vision, str)
        return cls(name, capacity.max_context, capacity.max_seqs, sees_images, plan.total_bytes, plan.gpu_bytes)


class EngineLoad(NamedTuple):
    """How busy one engine is, at a moment."""

    running_sequences: int
    waiting_sequences: int
    slots: int
    kv_blocks_used: int = 0
    kv_blocks: int = 0
    cache_bytes_used: int = 0
    cache_bytes: int = 0
    cancelled_tokens: int = 0  # since it started


class ModelClient(Protocol):
    """What a request can ask of a model."""

    @property
    def model_info(self) -> ModelInfo: ...

    def run(self, request: GenerationRequest) -> AsyncGenerator[Started | list[Delta], None]:
        """Runs a request: `Started`, and then its deltas. Closing the generator cancels it."""
        ...

    async def pool(self, request: PoolingRequest) -> Pooled:
        """Embeds or reranks. Cancelling the call cancels the request."""
        ...

    async def tokenize(self, prompt: Conversation | str, add_special_tokens: bool = True) -> list[int]: ...

    async def detokenize(self, token_ids: list[int]) -> str: ...


class EngineClient(ModelClient, Protocol):
    """The server's handle on a loaded model's engines: a `Worker` in this process, or a `Cluster` of replicas."""

    @property
    def is_ready(self) -> bool: ...

    def close(self) -> None:
        """Fails the requests that still run, and flushes the disk cache."""
        ...

    async def loads(self) -> dict[int, EngineLoad]:
        """The load of each replica that is up."""
        ...
