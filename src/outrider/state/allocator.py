"""Hands out the blocks or slots of a pool, and counts their references. It holds no tensor."""

import heapq
from collections.abc import Iterable


class Allocator:
    """A pool's free list and reference counts.

    Gives the lowest free index first, so a large pool's far pages are never touched.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.references: dict[int, int] = {}
        self._returned: list[int] = []  # a heap; all above it and `references` has never been used

    @property
    def num_free(self) -> int:
        return self.size - len(self.references)

    def take(self) -> int:
        if not self.num_free:
            raise RuntimeError("The pool is empty.")
        index = heapq.heappop(self._returned) if self._returned else len(self.references)
        self.references[index] = 1
        return index

    def retain(self, indices: Iterable[int]) -> None:
        for index in indices:
            self.references[index] += 1

    def release(self, indices: Iterable[int]) -> None:
        for index in indices:
            self.references[index] -= 1
            if not self.references[index]:
                del self.references[index]
                heapq.heappush(self._returned, index)
