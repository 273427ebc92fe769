"""Hands out the blocks or slots of a pool. It holds no tensor."""

import heapq
from collections.abc import Iterable


class Allocator:
    """Gives the lowest free index first, so a large pool's far pages are never touched."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._taken: set[int] = set()
        self._returned: list[int] = []  # a heap; all above it and `_taken` has never been used

    @property
    def num_free(self) -> int:
        return self.size - len(self._taken)

    def take(self) -> int:
        if not self.num_free:
            raise RuntimeError("The pool is empty.")
        index = heapq.heappop(self._returned) if self._returned else len(self._taken)
        self._taken.add(index)
        return index

    def release(self, indices: Iterable[int]) -> None:
        for index in indices:
            self._taken.remove(index)
            heapq.heappush(self._returned, index)
