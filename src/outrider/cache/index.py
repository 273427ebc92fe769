"""What the cache holds, within its budget. It touches no tensor and no clock."""

from collections.abc import Sequence
from typing import NamedTuple

from outrider.cache.eviction import Costs, rank
from outrider.cache.tree import Node, RadixTree
from outrider.state.allocator import Allocator

_NODES_PER_EVICTION = 128  # a large tree is ranked once for several evictions


class Hit(NamedTuple):
    """The longest prefix of a prompt that the cache holds. It is good until the cache next changes."""

    length: int = 0  # the tokens whose state it has
    num_shared: int = 0  # the tokens that an earlier sequence had too
    node: Node | None = None  # has the last of `length` tokens


class CacheIndex:
    """Finds, adds and evicts prefixes, within a budget of blocks.

    Snapshots are kept in blocks of the KV pool, so one count bounds both. Nothing is pinned: a running sequence has
    references of its own to the blocks that it shares.
    """

    def __init__(
        self, allocator: Allocator, block_size_tokens: int, budget_blocks: int, costs: Costs, alpha: float
    ) -> None:
        self.tree = RadixTree(allocator, block_size_tokens)
        self.budget_blocks, self.costs = budget_blocks, costs
        self._allocator, self._block_size, self._alpha = allocator, block_size_tokens, alpha
        self._num_snapshots = 0
        self._now = 0

    @property
    def used_blocks(self) -> int:
        return self.tree.num_blocks + self._num_snapshots * self.costs.snapshot_blocks

    def find(self, salt: str, tokens: list[int], limit: int) -> Hit:
        node, num_shared = self.tree.match(salt, tokens, limit)
        if not self.costs.snapshot_blocks:
            return Hit(num_shared, num_shared, node if num_shared else None)
        while node and not (node.snapshot and node.end <= num_shared):
            node = node.parent
        return Hit(node.end if node else 0, num_shared, node)

    def use(self, node: Node) -> None:
        """Records a hit on a node.

        Its ancestors are not refreshed: only their blocks were needed, and those outlast it anyway.
        """
        self._now += 1
        node.used_at = self._now

    def add(self, salt: str, tokens: list[int], length: int, blocks: Sequence[int]) -> tuple[Node | None, bool]:
        """The node that ends after `length` tokens, unless it did not fit, and whether its snapshot is to be filled."""
        if (
            self.costs.snapshot_blocks
            and -(-length // self._block_size) + self.costs.snapshot_blocks > self.budget_blocks
        ):
            return None, False
        node = self.tree.insert(salt, tokens, length, blocks)
        self.use(node)
        is_new = bool(self.costs.snapshot_blocks and not node.snapshot)
        if not self.make_room(is_new * self.costs.snapshot_blocks, keep=node):
            self._evict(node, self.used_blocks - self.budget_blocks)
            self.make_room(0)
            return None, False
        if is_new:
            node.snapshot = [self._allocator.take() for _ in range(self.costs.snapshot_blocks)]
            self._num_snapshots += 1
        return node, is_new

    def make_room(self, num_blocks: int, keep: Node | None = None) -> bool:
        while self.used_blocks + num_blocks > self.budget_blocks:
            victims = [node for node in self.rank() if node is not keep]
            if not victims:
                return False
            for node in victims[: 1 + len(victims) // _NODES_PER_EVICTION]:
                if node.parent:
                    self._evict(node, self.used_blocks + num_blocks - self.budget_blocks, keep)
        return True

    def rank(self) -> list[Node]:
        return rank(self.tree.nodes, self.costs, self._alpha)

    def _evict(self, node: Node, excess_blocks: int, keep: Node | None = None) -> None:
        """Frees what a node can give.

        An inner node loses only its snapshot. A leaf that any token can resume from loses only its end.
        """
        if node.saving:
            node.saving.result()
        if node.snapshot:
            self._allocator.release(node.snapshot)
            node.snapshot = []
            self._num_snapshots -= 1
        elif not self.costs.snapshot_blocks and 0 < excess_blocks < len(node.blocks):
            self.tree.split(
                node, (node.start // self._block_size + len(node.blocks) - excess_blocks) * self._block_size
            )
        while not node.children and (parent := node.parent):
            self.tree.remove(node)
            if not self.costs.snapshot_blocks or parent.snapshot or parent is keep:
                return
            node = parent  # blocks that lead to no snapshot are of no use
        if self.costs.snapshot_blocks and node.parent and len(node.children) == 1:
            self.tree.merge_into_child(node)
