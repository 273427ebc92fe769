"""The bytes behind the cache: copies between slots, blocks and the host."""

from collections.abc import Sequence

import numpy as np

from outrider.runner.part import Memory, Part


class Storage:
    """The target's part comes first. A snapshot is each part's slot, end to end, laid over whole blocks."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = parts
        self._pools = [part.blocks for part in parts if part.blocks is not None]
        self.block_bytes = sum(pool.shape[1] for pool in self._pools)
        self.snapshot_blocks = -(-sum(part.snapshot_bytes for part in parts) // self.block_bytes)

    def copy_block(self, source: int, target: int) -> None:
        for pool in self._pools:
            pool[target] = pool[source]

    def slot(self, slot: int) -> list[Memory]:
        return [pool[slot] for part in self.parts for pool in part.slots]

    def pages(self, blocks: Sequence[int]) -> list[Memory]:
        return [pool[block] for block in blocks for pool in self._pools]

    def read_snapshot(self, blocks: Sequence[int]) -> list[Memory]:
        """A copy for each part."""
        copies = [np.empty(part.snapshot_bytes, np.uint8) for part in self.parts]
        pour(self.pages(blocks), copies)
        return copies


def pour(sources: Sequence[Memory], targets: Sequence[Memory]) -> None:
    """Copies as if each list were one run of bytes, until either ends."""
    remaining = iter(targets)
    target: Memory | None = np.empty(0, np.uint8)
    for source in sources:
        while len(source) and target is not None:
            size = min(len(source), len(target))
            target[:size] = source[:size]
            source, target = source[size:], target[size:] if size < len(target) else next(remaining, None)
