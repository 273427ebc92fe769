"""What every model that embeds does around its layers: from texts to items, and from pooled rows to vectors."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from threading import Event

import numpy as np

from outrider.backends import Floats
from outrider.checks import shown
from outrider.errors import RequestError
from outrider.models.pooling import Recipe
from outrider.service.pooled import OnProgress, Pooled
from outrider.text import Tokenizer
from outrider.text.items import Item, ItemBuilder
from outrider.text.prompt_builder import is_token_id


class Embedder(ABC):
    """Embeds or reranks, as a recipe says. Any thread may use it."""

    def __init__(
        self, name: str, recipe: Recipe, tokenizer: Tokenizer, *, vocab_size: int, max_context: int, width: int
    ) -> None:
        self.name, self.tokenizer, self.max_context, self.width = name, tokenizer, max_context, width
        self.task, self._recipe = recipe.task, recipe
        self._items = ItemBuilder(tokenizer, vocab_size, max_context, lowercases=recipe.lowercases)

    def embed(
        self,
        texts: object,
        *,
        truncate: bool = False,
        dimensions: int | None = None,
        prompt_name: str | None = None,
        cancelled: Event | None = None,
        on_progress: OnProgress | None = None,
    ) -> Pooled:
        """A vector for each text, or list of token ids. All are checked before any runs."""
        if self.task != "embed":
            raise RequestError(f"{self.name} is a reranker, so it gives scores and no embeddings.")
        if dimensions is not None and not (is_token_id(dimensions) and 1 <= dimensions <= self.width):
            raise RequestError(f"dimensions must be a whole number from 1 to {self.width}, not {shown(dimensions)}.")
        prompt, pools_prompt = self._prompt(prompt_name), self._recipe.pools_prompt
        items = self._items.singles(texts, prompt, truncate=truncate, pools_prompt=pools_prompt)
        return Pooled.of(items, self._run(items, dimensions or self.width, cancelled, on_progress))

    def rerank(
        self,
        query: object,
        documents: object,
        *,
        truncate: bool = False,
        cancelled: Event | None = None,
        on_progress: OnProgress | None = None,
    ) -> Pooled:
        """A score for each document. The higher, the better it answers the query."""
        if self.task != "rerank":
            raise RequestError(f"{self.name} gives embeddings, and cannot rerank. Use a cross-encoder.")
        items = self._items.pairs(query, documents, self._recipe.default_prompt, truncate=truncate)
        return Pooled.of(items, self._run(items, 1, cancelled, on_progress)[:, 0])

    @abstractmethod
    def _results(self, items: list[Item], cancelled: Event | None) -> Iterator[Floats]:
        """The items' results in order, some at a time, and not yet normalised."""

    def _prompt(self, name: str | None) -> str:
        prompts = self._recipe.prompts
        if name is not None and name not in list(prompts):
            known = f"It has {', '.join(prompts)}." if prompts else "Its files name none."
            raise RequestError(f"{self.name} has no prompt named {shown(name)}. {known}")
        return self._recipe.default_prompt if name is None else prompts[name]

    def _run(self, items: list[Item], width: int, cancelled: Event | None, on_progress: OnProgress | None) -> Floats:
        results, done = np.empty((len(items), width), np.float32), 0
        for values in self._results(items, cancelled):
            kept = values[:, :width]
            results[done : done + len(kept)] = _normalised(kept) if self._recipe.normalises else kept
            done += len(kept)
            if on_progress:
                on_progress(done, len(items))
        return results


def _normalised(vectors: Floats) -> Floats:
    """A running sum has one order, where NumPy's plain sum along a row may depend on the machine."""
    lengths = np.sqrt(np.square(vectors, dtype=np.float64).cumsum(1)[:, -1:])
    return np.asarray(vectors / np.maximum(lengths, 1e-12), np.float32)
