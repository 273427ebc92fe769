"""Chooses the tokens that a head scores."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_COVERAGE = 0.98
_LEAST, _MOST = 4096, 32768


def choose_vocabulary(counts: NDArray[np.intp], size: int | None, known: Sequence[int]) -> tuple[int, ...]:
    """The commonest first. Of tokens with one count, those that the head knew come first, and then the lowest ids."""
    earlier_rank = np.full(len(counts), len(known))
    earlier_rank[list(known)] = np.arange(len(known))
    ranking = np.lexsort((earlier_rank, -counts))
    covering = int(np.searchsorted(counts[ranking].cumsum(), _COVERAGE * counts.sum())) + 1
    return tuple(ranking[: size or min(max(covering, len(known), _LEAST), _MOST)].tolist())
