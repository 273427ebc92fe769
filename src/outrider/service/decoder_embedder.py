"""Embeddings from a model that also writes text, such as Qwen3-Embedding: its engine's hidden states, pooled."""

from collections.abc import Iterator
from contextlib import closing
from threading import Event

from outrider.backends import Floats
from outrider.errors import CheckpointError, RequestError
from outrider.loading import ModelFiles, Progress
from outrider.models.pooling import Recipe, lacks_lm_head, read_answers, read_decoder_recipe
from outrider.options import EngineOptions
from outrider.runner.pooling import pool
from outrider.service.embedder import Embedder
from outrider.service.generation import Generation
from outrider.service.judge import Judge
from outrider.service.prefills import Prefill, prefill
from outrider.service.request import GenerationRequest
from outrider.service.service import Service
from outrider.text.items import Item


class EmbeddingService(Service):
    """A generating model whose files say how to pool it. One engine and one copy of the weights do both."""

    def __init__(self, files: ModelFiles, options: EngineOptions, progress: Progress) -> None:
        self._recipe: Recipe | str
        try:
            self._recipe = read_decoder_recipe(files.checkpoint)
        except CheckpointError as error:  # it can still write text
            self._recipe = str(error)
        super().__init__(files, options, progress)
        self._lacks_lm_head = lacks_lm_head(files.checkpoint, files.circuit)
        self._answers = read_answers(files.checkpoint)

    def pooling(self) -> Embedder | Judge:
        """It is not kept, as a cycle would hold the weights until a collection."""
        if isinstance(self._recipe, str):
            raise RequestError(f"{self.name} cannot embed. {self._recipe}")
        if self._answers is None:
            return _DecoderEmbedder(self, self._recipe)
        if self.rerank_prompt is None:
            raise RequestError(f"{self.name} is a reranker of a family whose prompt Outrider does not know.")
        return Judge(self, self.rerank_prompt, self._answers)

    def prepare(self, request: GenerationRequest, abandoned: Event | None = None) -> list[Generation]:
        self._need_lm_head()
        return super().prepare(request, abandoned)

    def prepare_logits(self, prompt: list[int], num_rows: int, salt: str | None = None) -> Generation:
        self._need_lm_head()
        return super().prepare_logits(prompt, num_rows, salt)

    def _need_lm_head(self) -> None:
        if self._lacks_lm_head:
            task = "embed" if self._answers is None else "rerank"
            raise RequestError(f"{self.name} is a model to {task} with. It has no LM head, so it cannot write text.")


class _DecoderEmbedder(Embedder):
    def __init__(self, service: Service, recipe: Recipe) -> None:
        plan, self._service = service.plan, service
        context = plan.capacity.max_context
        super().__init__(
            service.name,
            recipe,
            service.prompts.need_tokenizer(),
            vocab_size=plan.circuit.vocab_size,
            max_context=min(plan.options.max_context or recipe.max_context or context, context),
            width=recipe.kept(len(recipe.pooling) * plan.circuit.width),
        )

    def _results(self, items: list[Item], cancelled: Event | None) -> Iterator[Floats]:
        modes, width = self._recipe.pooling, self._service.plan.circuit.width

        def make(item: Item) -> Prefill:
            first = len(item.tokens) - 1 if set(modes) == {"lasttoken"} else item.unpooled
            return Prefill(item, first, width, uses_cache=False)

        with closing(prefill(self._service, items, make, cancelled)) as ended:
            for each in ended:
                yield pool(modes, each.rows, each.first)[None]
