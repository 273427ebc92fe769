"""A loaded pooling model, which embeds or reranks for any thread."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Event
from typing import Self

import numpy as np

from outrider.backends import Floats
from outrider.checkpoints import Checkpoint
from outrider.checks import shown
from outrider.engine.thread import CLOSED, check_not_forked
from outrider.errors import OutriderError, RequestError
from outrider.loading import Progress
from outrider.loading.pooling import load_pooling
from outrider.options import EngineOptions
from outrider.runner.pooling import PoolingRunner
from outrider.service.pooled import Pooled, check_wanted
from outrider.sizes import format_size
from outrider.text.items import Item, ItemBuilder
from outrider.text.prompt_builder import is_token_id

_STEPS_IN_FLIGHT = 2  # of one request, so that its next is ready when one ends

OnProgress = Callable[[int, int], None]  # takes the items done, and all of them


class PoolingService:
    """Steps run on a thread of its own in order of arrival, so a short request waits for few of a long one's."""

    def __init__(self, checkpoint: Checkpoint, options: EngineOptions, progress: Progress) -> None:
        loaded = load_pooling(checkpoint, options, progress)
        self.name, self.plan, self.tokenizer = checkpoint.name, loaded.plan, loaded.tokenizer
        self.isa, self.threads = loaded.backend.arithmetic, loaded.backend.threads
        circuit, self._recipe = self.plan.circuit, self.plan.circuit.recipe
        self.task, self.width, self.max_context = self._recipe.task, circuit.width, self.plan.max_context
        self._items = ItemBuilder(
            self.tokenizer, circuit.vocab_size, self.max_context, lowercases=self._recipe.lowercases
        )
        self._runner: PoolingRunner | None = loaded.runner  # None once closed, which frees its memory
        self._halt, self._thread = loaded.backend.halt, ThreadPoolExecutor(1, "outrider-pooling")
        self._process = os.getpid()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Fails what still runs."""
        self._runner = None
        if os.getpid() == self._process:
            self._halt()
            self._thread.shutdown()

    @property
    def summary(self) -> str:
        """The start-up line."""
        work = f"embeds in {self.width:,} dimensions" if self.task == "embed" else "reranks"
        return (
            f"{self.name}: {self.plan.circuit.family}, {work}, {self.plan.layout.weights_format} weights, "
            f"context {self.max_context:,}, {self.threads} thread{'s' * (self.threads > 1)} ({self.isa}), "
            f"up to {format_size(self.plan.total_bytes)}"
        )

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

        def finish(vectors: Floats) -> Floats:
            return _normalised(vectors[:, :dimensions]) if self._recipe.normalises else vectors[:, :dimensions]

        return Pooled.of(items, self._run(items, finish, dimensions or self.width, cancelled, on_progress))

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
        return Pooled.of(items, self._run(items, lambda scores: scores, 1, cancelled, on_progress)[:, 0])

    def _prompt(self, name: str | None) -> str:
        prompts = self._recipe.prompts
        if name is not None and name not in list(prompts):
            known = f"It has {', '.join(prompts)}." if prompts else "Its files name none."
            raise RequestError(f"{self.name} has no prompt named {shown(name)}. {known}")
        return self._recipe.default_prompt if name is None else prompts[name]

    def _run(
        self,
        items: list[Item],
        finish: Callable[[Floats], Floats],
        width: int,
        cancelled: Event | None,
        on_progress: OnProgress | None,
    ) -> Floats:
        results, done = np.empty((len(items), width), np.float32), 0
        for values in self._results(items, cancelled):
            results[done : done + len(values)] = finish(values)
            done += len(values)
            if on_progress:
                on_progress(done, len(items))
        return results

    def _results(self, items: list[Item], cancelled: Event | None) -> Iterator[Floats]:
        """Step by step."""
        check_not_forked(self._process)
        steps: deque[Future[Floats]] = deque()
        try:
            for batch in _batches(items, self.plan.step_rows):
                check_wanted(cancelled)
                steps.append(self._thread.submit(self._step, batch))
                if len(steps) == _STEPS_IN_FLIGHT:
                    yield steps.popleft().result()
            while steps:
                yield steps.popleft().result()
        except RuntimeError:  # of a halted device, or of a thread that has shut down
            if self._runner is None:
                raise OutriderError(CLOSED) from None
            raise
        finally:
            for step in steps:
                step.cancel()

    def _step(self, items: Sequence[Item]) -> Floats:
        if (runner := self._runner) is None:
            raise OutriderError(CLOSED)
        return runner.step([(item.tokens, item.first_segment, item.unpooled) for item in items])


def _batches(items: list[Item], most_rows: int) -> Iterator[list[Item]]:
    first = rows = 0
    for index, item in enumerate(items):
        if rows and rows + len(item.tokens) > most_rows:
            yield items[first:index]
            first, rows = index, 0
        rows += len(item.tokens)
    if rows:
        yield items[first:]


def _normalised(vectors: Floats) -> Floats:
    """A running sum has one order, where NumPy's plain sum along a row may depend on the machine."""
    lengths = np.sqrt(np.square(vectors, dtype=np.float64).cumsum(1)[:, -1:])
    return np.asarray(vectors / np.maximum(lengths, 1e-12), np.float32)
