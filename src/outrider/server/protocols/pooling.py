"""What the requests for embeddings and for reranking share."""

from typing import ClassVar

from outrider.server.protocols.fields import Fields, Respellings
from outrider.server.protocols.spellings import respell_truncation

MOST_ITEMS = 2048  # OpenAI's limit, by which clients size their batches


class PoolingFields(Fields):
    """The fields of every route that gives a value for each text."""

    respellings: ClassVar[Respellings] = (respell_truncation,)
    model: str | None = None
    truncate: bool | None = None

    def truncates(self, *, by_default: bool) -> bool:
        return by_default if self.truncate is None else self.truncate
