"""The bytes behind the prefix cache: copies between slots, blocks and the host."""

from collections.abc import Sequence

import numpy as np

from outrider.backends import Buffer, Bytes, Memory
from outrider.runner import ModelState


class Storage:
    """The state of a target and its drafters, which share block and slot numbers. The target's comes first.

    A snapshot is each one's slot, end to end, laid over whole blocks.
    """

    def __init__(self, memory: Memory, states: Sequence[ModelState]) -> None:
        self.states, self._memory = states, memory
        self._pools = [pool for state in states for pool in state.blocks]
        self.block_bytes = sum(pool.shape[1] for pool in self._pools)
        self.snapshot_blocks = -(-sum(state.snapshot_bytes for state in states) // self.block_bytes)

    def slot(self, slot: int) -> list[Buffer]:
        return [pool[slot] for state in self.states for pool in state.slots]

    def pages(self, blocks: Sequence[int]) -> list[Buffer]:
        return [pool[block] for block in blocks for pool in self._pools]

    def clear(self, state: ModelState, blocks: Sequence[int]) -> None:
        for pool in state.blocks:
            zeros = np.zeros(pool.shape[1], np.uint8)
            for block in blocks:
                self._memory.copy(zeros, pool[block])

    def read_snapshot(self, blocks: Sequence[int]) -> list[Bytes]:
        """A copy on the host for each model."""
        copies = [np.empty(state.snapshot_bytes, np.uint8) for state in self.states]
        self.copy_bytes(self.pages(blocks), copies)
        return copies

    def copy_bytes(self, sources: Sequence[Buffer], targets: Sequence[Buffer]) -> None:
        """Copies as if each list were one run of bytes, until either ends."""
        remaining = iter(targets)
        target = next(remaining, None)
        for source in sources:
            while len(source) and target is not None:
                size = min(len(source), len(target))
                self._memory.copy(source[:size], target[:size])
                source, target = source[size:], target[size:] if size < len(target) else next(remaining, None)
