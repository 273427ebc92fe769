"""OpenAI's embeddings."""

import base64
from typing import ClassVar, Literal

from outrider.errors import RequestError
from outrider.server.client import EmbedRequest, Json
from outrider.server.protocols.fields import Count, Items
from outrider.server.protocols.pooling import MOST_ITEMS, PoolingFields
from outrider.service import Pooled


class EmbeddingRequest(PoolingFields):
    """The body of /v1/embeddings."""

    refused: ClassVar = {"messages": "Use input."}
    input: str | Items[str] | Items[int] | Items[Items[int]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None
    prompt_name: str | None = None
    tokenizer: Literal["cl100k_base", "model"] | None = None  # whose ids `input` has

    def translate(self, *, truncates: bool) -> EmbedRequest:
        items, truncate = self._items(), self.truncates(by_default=truncates)
        if not items:
            raise RequestError("input must not be empty.")
        if len(items) > MOST_ITEMS:
            raise RequestError(f"input is too long: its limit is {MOST_ITEMS} texts.")
        return EmbedRequest(items, self.tokenizer, truncate, self.dimensions, self.prompt_name)

    def answer(self, pooled: Pooled, model: str) -> Json:
        is_base64, num_tokens = self.encoding_format == "base64", sum(pooled.token_counts)
        vectors = (base64.b64encode(row.astype("<f4")).decode() if is_base64 else row.tolist() for row in pooled.values)
        return {
            "object": "list",
            "data": ({"object": "embedding", "index": i, "embedding": vector} for i, vector in enumerate(vectors)),
            "model": model,
            "usage": {"prompt_tokens": num_tokens, "total_tokens": num_tokens},
            "truncated": pooled.truncated,
        }

    def _items(self) -> list[str | list[int]]:
        if isinstance(self.input, str):
            return [self.input]
        token_ids = [item for item in self.input if isinstance(item, int)]
        return [token_ids] if token_ids else [item for item in self.input if not isinstance(item, int)]
