"""What embedding and reranking give, and what all that do either share."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from threading import Event
from typing import Self

import numpy as np

from outrider.backends import Floats
from outrider.errors import CheckpointError, RequestError
from outrider.text.items import Item

OnProgress = Callable[[int, int], None]  # takes the items done, and all of them


@dataclass(frozen=True)
class Pooled:
    """A request's results, in the order of its items."""

    values: Floats  # vectors as [items, width], or scores as [items]
    token_counts: list[int]  # that the model read
    truncated: list[int]  # the indices of the items that were cut

    @classmethod
    def of(cls, items: Sequence[Item], values: Floats) -> Self:
        if not np.isfinite(values).all():
            raise CheckpointError("The model gave values that are not finite. Its weights may be damaged.")
        return cls(values, [len(item.tokens) for item in items], [i for i, item in enumerate(items) if item.is_cut])


def check_wanted(cancelled: Event | None) -> None:
    if cancelled and cancelled.is_set():
        raise RequestError("The request was cancelled.")


def batches(items: list[Item], most_rows: int, most_items: int | None = None) -> Iterator[list[Item]]:
    """Runs of items within both limits. One that has more rows is alone."""
    first = rows = 0
    for index, item in enumerate(items):
        if rows and (rows + len(item.tokens) > most_rows or index - first == most_items):
            yield items[first:index]
            first, rows = index, 0
        rows += len(item.tokens)
    if rows:
        yield items[first:]
