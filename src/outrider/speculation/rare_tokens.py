"""The tokens beyond the trimmed vocabulary that one sequence's drafts can still be."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from outrider.backends import Chunk, Executable


class RareTokens:
    """The tokenizer's added tokens, then the context's rare ones. When it is full, the one least lately seen leaves."""

    def __init__(self, rows: NDArray[np.uint16], is_rare: bytes, added_tokens: Sequence[int]) -> None:
        """`is_rare` has a byte for each id that can be picked."""
        self._rows = rows
        self._ids = np.zeros(len(rows), np.int32)
        self._is_rare = is_rare
        pinned = [token for token in added_tokens if self._can_hold(token)][: max(len(rows) // 8, 1)]
        self._pinned = set(pinned)
        self._ids[: len(pinned)] = pinned
        self._places: dict[int, int] = {}  # of the context's tokens, the least lately seen first
        self._unread = set(range(len(pinned)))  # places whose rows are still to be fetched
        self._num_seen = 0

    def update(self, tokens: Sequence[int], head_rows: Executable) -> tuple[NDArray[np.int32], NDArray[np.uint16]]:
        """The ids, and their rows of the LM head."""
        room = len(self._rows) - len(self._pinned)
        for token in tokens[self._num_seen :] if room else ():
            if self._can_hold(token) and token not in self._pinned:
                place = self._places.pop(token, None)
                if place is None:
                    is_full = len(self._places) == room
                    place = self._places.pop(next(iter(self._places))) if is_full else self._size
                    self._ids[place] = token
                    self._unread.add(place)
                self._places[token] = place
        self._num_seen = len(tokens)
        while self._unread:
            places = [self._unread.pop() for _ in range(min(len(self._unread), head_rows.max_rows))]
            values = head_rows.run([Chunk(self._ids[places].tolist(), 0, 0, (), 0, 0)])
            self._rows[places] = (values.view(np.uint32) + 0x8000) >> 16
        return self._ids[: self._size], self._rows[: self._size]

    def _can_hold(self, token: int) -> bool:
        return token < len(self._is_rare) and self._is_rare[token] > 0

    @property
    def _size(self) -> int:
        return len(self._pinned) + len(self._places)
