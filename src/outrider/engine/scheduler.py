"""Decides which rows each step runs. It touches no tensor and no clock."""

from collections import deque

from outrider.engine.sequence import Sequence
from outrider.runner import Capacity
from outrider.state.allocator import Allocator


class Scheduler:
    """First come, first served. When blocks run out, the youngest sequence gives its up, and is computed again later.

    The pool holds at least one full context, so the oldest sequence always moves on.
    """

    def __init__(self, capacity: Capacity, block_size_tokens: int) -> None:
        self.slots = Allocator(capacity.max_seqs)
        self.blocks = Allocator(capacity.kv_blocks)
        self.running: list[Sequence] = []  # the oldest first
        self.waiting: deque[Sequence] = deque()
        self._prefill_chunk = capacity.prefill_chunk
        self._max_draft_tokens = capacity.max_draft_tokens
        self._block_size_tokens = block_size_tokens

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.slot is None:
            self.waiting.remove(sequence)
        else:
            self._release(sequence)

    def schedule(self) -> list[tuple[Sequence, int]]:
        """Each sequence of the next step, with how many of its tokens to feed. Each has the blocks that they need."""
        for sequence in [sequence for sequence in self.running if sequence.is_cancelled]:
            self._release(sequence)
        for sequence in list(self.running):
            while sequence.slot is not None and not self._grow(sequence, len(sequence.tokens)):
                self._preempt(self.running[-1])
        self._admit()

        batch = []
        prefill_left = self._prefill_chunk
        for sequence in self.running:
            num_tokens = sequence.num_unfed
            if num_tokens > 1:
                num_tokens = min(num_tokens, prefill_left)
                prefill_left -= num_tokens
            if num_tokens:
                batch.append((sequence, num_tokens))
        return batch

    def make_room_for_drafts(self, sequence: Sequence) -> int:
        """How many drafts it may have. They get free blocks only, and none goes where the last token will."""
        length = len(sequence.tokens)
        most = (len(sequence.blocks) + self.blocks.num_free) * self._block_size_tokens
        end = min(length + self._max_draft_tokens, sequence.max_length - 1, most)
        self._grow(sequence, end)
        return end - length

    def drop_spare_blocks(self, sequence: Sequence) -> None:
        needed = -(-len(sequence.tokens) // self._block_size_tokens)
        self.blocks.release(sequence.blocks[needed:])
        del sequence.blocks[needed:]

    def _admit(self) -> None:
        while self.waiting and self.slots.num_free:
            sequence = self.waiting[0]
            if not sequence.is_cancelled:
                if not self._grow(sequence, len(sequence.tokens)):
                    return
                sequence.slot = self.slots.take()
                self.running.append(sequence)
            self.waiting.popleft()

    def _grow(self, sequence: Sequence, num_tokens: int) -> bool:
        """Gives it blocks for this many tokens, or none."""
        missing = -(-num_tokens // self._block_size_tokens) - len(sequence.blocks)
        if missing > self.blocks.num_free:
            return False
        for _ in range(missing):
            sequence.blocks.append(self.blocks.take())
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence)
        sequence.preemptions += 1
        self.waiting.appendleft(sequence)

    def _release(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        self.running.remove(sequence)
        self.slots.release([sequence.slot])
        self.blocks.release(sequence.blocks)
        sequence.slot, sequence.blocks, sequence.num_fed, sequence.num_settled = None, [], 0, 0
        sequence.speculating = None
