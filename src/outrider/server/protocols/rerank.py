"""Cohere's and Jina's reranking."""

from typing import Annotated, ClassVar

from pydantic import Field

from outrider.server.client import Json, RerankRequest
from outrider.server.protocols.encoding import new_id
from outrider.server.protocols.fields import Count, Fields, Items
from outrider.server.protocols.pooling import MOST_ITEMS, PoolingFields
from outrider.service import Pooled


class Document(Fields):
    text: str


class RankingRequest(PoolingFields):
    """The body of /v1/rerank."""

    refused: ClassVar = {
        **dict.fromkeys(("max_tokens_per_doc", "max_chunks_per_doc"), "Use truncate."),
        "rank_fields": "Send each document as one text.",
    }
    query: str
    documents: Annotated[Items[str | Document], Field(max_length=MOST_ITEMS)]  # a search may have found none
    top_n: Count | None = None
    return_documents: bool = True

    def translate(self, *, truncates: bool) -> RerankRequest:
        return RerankRequest(self.query, self._texts(), self.truncates(by_default=truncates))

    def answer(self, pooled: Pooled, model: str) -> Json:
        """The best documents first, and equals in the request's order."""
        scores, texts = pooled.values.tolist(), self._texts()
        results = [
            {"index": index, "relevance_score": scores[index]}
            | ({"document": {"text": texts[index]}} if self.return_documents else {})
            for index in sorted(range(len(scores)), key=lambda index: -scores[index])[: self.top_n]
        ]
        return {
            "id": new_id("rerank-"),
            "model": model,
            "results": results,
            "usage": {"total_tokens": sum(pooled.token_counts)},
            "truncated": pooled.truncated,
        }

    def _texts(self) -> list[str]:
        return [document if isinstance(document, str) else document.text for document in self.documents]
