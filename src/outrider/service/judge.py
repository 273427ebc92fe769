"""Reranking with a model that writes text, as Qwen3-Reranker does: by how much likelier it is to say yes than no."""

import math
from contextlib import closing
from decimal import Decimal
from threading import Event

import numpy as np

from outrider.backends import Floats
from outrider.checkpoints.text_defaults import RerankPrompt
from outrider.errors import RequestError
from outrider.service.pooled import OnProgress, Pooled
from outrider.service.prefills import Prefill, prefill
from outrider.service.service import Service
from outrider.text.control_tokens import ControlTokens
from outrider.text.items import Item, check_fit, check_pairs, naming


class Judge:
    """A generating model with an `Embedder`'s methods. Documents share the query's state in the prefix cache."""

    task = "rerank"

    def __init__(self, service: Service, prompt: RerankPrompt, answers: Floats | None = None) -> None:
        """`answers` are the LM head's rows for yes and no, for a model that has no others."""
        self._service, self._prompt, self._answers = service, prompt, answers
        self.name, self.max_context, self.width = service.name, service.max_context, 1
        self.tokenizer = service.prompts.need_tokenizer()
        self._controls = ControlTokens(self.tokenizer)

    def embed(self, texts: object, **_: object) -> Pooled:
        if self._answers is not None:
            raise RequestError(f"{self.name} is a reranker, so it gives scores and no embeddings.")
        raise cannot_pool(self._service)

    def rerank(
        self,
        query: object,
        documents: object,
        *,
        truncate: bool = False,
        cancelled: Event | None = None,
        on_progress: OnProgress | None = None,
    ) -> Pooled:
        """The probability of yes, for each document. Only a document is ever cut."""
        answers = [self._controls.encode(word) for word in (self._prompt.yes, self._prompt.no)]
        if any(len(tokens) != 1 for tokens in answers):
            raise RequestError(
                f"{self.name} cannot rerank: {self._prompt.yes} and {self._prompt.no} are not one token each."
            )
        [[yes], [no]], items, scores = answers, self._items(query, documents, truncate), list[float]()
        with closing(prefill(self._service, items, self._prefill, cancelled)) as ended:
            for each in ended:
                scores.append(_sigmoid(self._lead(each, yes, no)))
                if on_progress:
                    on_progress(len(scores), len(items))
        return Pooled.of(items, np.array(scores, np.float32))

    def _prefill(self, item: Item) -> Prefill:
        first = len(item.tokens) - (self._answers is not None)
        return Prefill(item, first, self._service.plan.circuit.width, uses_cache=True)

    def _lead(self, ended: Prefill, yes: int, no: int) -> float:
        """Of the logit of yes over that of no."""
        if self._answers is None:
            assert ended.logits is not None
            return float(ended.logits[0, yes] - ended.logits[0, no])
        for_yes, for_no = self._answers.astype(np.float64)
        return float(((for_yes - for_no) * ended.rows[0]).cumsum()[-1])  # one order on every machine

    def _items(self, query: object, documents: object, truncate: bool) -> list[Item]:
        question, texts = check_pairs(query, documents)
        prompt, ending = self._prompt, self._controls.encode(self._prompt.closing)
        opening = self._controls.encode(prompt.opening + self._escaped(question) + prompt.between)
        room, items = self.max_context - len(opening) - len(ending), []
        if room < 1:
            raise RequestError(
                f"The query leaves no room for a document in the context of {self.max_context:,} tokens."
            )
        for index, text in enumerate(texts):
            tokens = self._controls.encode(self._escaped(" " + text))
            with naming("documents", index):
                count = self.max_context - room + len(tokens)
                check_fit(count, self.max_context, truncate=truncate, subject="With the query, it")
            items.append(Item(np.array([*opening, *tokens[:room], *ending], np.int32), len(tokens) > room))
        return items

    def _escaped(self, text: str) -> str:
        """A control token in it stays text. Of a text that is far too long, enough is kept to show that."""
        return str(self._controls.escape(self.tokenizer.beginning(text, self.max_context)))


def cannot_pool(service: Service) -> RequestError:
    return RequestError(
        f"{service.name} writes text, and its files do not say how to embed or rerank with it. Use a model such as "
        "sentence-transformers/all-MiniLM-L6-v2 for embeddings, or cross-encoder/ms-marco-MiniLM-L6-v2 to rerank."
    )


def _sigmoid(x: float) -> float:
    """In decimals, whose exponential is the same on every machine."""
    return float(1 / (1 + Decimal(min(-x, 700)).exp())) if math.isfinite(x) else math.nan
