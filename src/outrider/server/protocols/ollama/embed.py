"""Ollama's /api/embed, and the older /api/embeddings."""

import time
from typing import Annotated

import numpy as np
from pydantic import Field

from outrider.server.client import EmbedRequest, Json
from outrider.server.protocols.fields import Items
from outrider.server.protocols.ollama.answers import nanoseconds
from outrider.server.protocols.ollama.fields import ModelFields
from outrider.service import Pooled

MOST_TEXTS = 8192  # Ollama has no limit, so LangChain sends all of a store's texts at once


class OllamaEmbedRequest(ModelFields):
    """The body of /api/embed."""

    input: Annotated[Items[str], Field(max_length=MOST_TEXTS)] | str = ""
    truncate: bool = True
    dimensions: Annotated[int, Field(ge=0)] = 0
    prompt_name: str | None = None
    options: Json = {}  # clients send their sampling options here too

    def translate(self) -> EmbedRequest:
        items: list[str | list[int]] = [self.input] if isinstance(self.input, str) else [*self.input]
        return EmbedRequest(items, None, self.truncate, self.dimensions or None, self.prompt_name)

    def answer(self, pooled: Pooled, model: str, arrived_at: float, load_seconds: float) -> Json:
        """Every vector has length 1, which clients count on. One that the model has normalised keeps its bits."""
        norms = np.linalg.norm(pooled.values, axis=1, keepdims=True)
        vectors = pooled.values / np.where((abs(norms - 1) < 1e-4) | (norms == 0), np.float32(1), norms)
        return {
            "model": model,
            "embeddings": (vector.tolist() for vector in vectors),
            "total_duration": nanoseconds(time.perf_counter() - arrived_at),
            "load_duration": nanoseconds(load_seconds),
            "prompt_eval_count": sum(pooled.token_counts),
        }


class OlderEmbedRequest(ModelFields):
    """The body of /api/embeddings. Its one vector is as the model gives it."""

    prompt: str = ""
    options: Json = {}

    def translate(self) -> EmbedRequest:
        return EmbedRequest([self.prompt], None, True, None, None)

    def answer(self, pooled: Pooled) -> Json:
        return {"embedding": pooled.values[0].tolist()}
