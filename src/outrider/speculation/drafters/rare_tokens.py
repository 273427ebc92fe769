"""The tokens beyond the trimmed vocabulary that one sequence's drafts can still be."""

from collections.abc import Sequence

import numpy as np

from outrider.backends import Batch, Buffer, Chunk, ExtraTokens
from outrider.runner import Runner
from outrider.speculation.drafters.mtp_graphs import HEAD_ROWS, HEAD_ROWS_AT_ONCE


class RareTokens:
    """The tokenizer's added tokens, then the context's rare ones. When it is full, the one least lately seen leaves."""

    def __init__(self, rows: Buffer, is_rare: bytes, added_tokens: Sequence[int]) -> None:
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
        self._extra: ExtraTokens | None = None

    def update(self, tokens: Sequence[int], runner: Runner) -> ExtraTokens:
        """Takes in the context's new tokens, and fetches their rows of the LM head."""
        if self._extra and len(tokens) == self._num_seen:
            return self._extra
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
            places = [self._unread.pop() for _ in range(min(len(self._unread), HEAD_ROWS_AT_ONCE))]
            [output] = runner.step(Batch([Chunk(self._ids[places].tolist(), 0, 0, (), 0, 0)], graph=HEAD_ROWS))
            runner.memory.copy_as_bf16(output.hidden, self._rows, places)
        if not self._extra or len(self._extra.ids) < self._size:
            scores = runner.plan.circuit.draft_scoring
            self._extra = ExtraTokens(self._ids[: self._size], self._rows[: self._size], scores.gain, scores.cap)
        return self._extra

    def _can_hold(self, token: int) -> bool:
        return token < len(self._is_rare) and self._is_rare[token] > 0

    @property
    def _size(self) -> int:
        return len(self._pinned) + len(self._places)
