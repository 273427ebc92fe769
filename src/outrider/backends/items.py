"""An encoder's items as the chunks that a backend runs."""

from collections.abc import Sequence
from itertools import accumulate

from outrider.backends import Chunk


def item_chunks(lengths: Sequence[int], tokens: Sequence[int] | None) -> list[Chunk]:
    """Each item is a whole sequence with no slot and no blocks."""
    ids = [0] * sum(lengths) if tokens is None else tokens
    if len(ids) != sum(lengths):
        raise ValueError(f"The items have {sum(lengths)} rows, but there are {len(ids)} tokens.")
    ends = accumulate(lengths)
    return [Chunk(ids[end - length : end], 0, 0, (), 0, length) for end, length in zip(ends, lengths, strict=True)]
