"""A radix tree over tokens. Its nodes end at any token, and hold references to the blocks that cover them."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from outrider.prefixes import common_length
from outrider.state.allocator import Allocator


@dataclass(eq=False)
class Node:
    """A run of tokens, with the blocks that cover it.

    A block that it shares with its parent's span also has the parent's rows, as it began as a copy of them.
    """

    parent: "Node | None"  # None for a root, and once it is removed
    start: int
    tokens: list[int]
    blocks: list[int]
    children: dict[int, "Node"] = field(default_factory=dict)  # by their first token
    snapshot: list[int] = field(default_factory=list)  # the blocks that hold the recurrent state after its last token
    used_at: int = 0
    saving: Future[None] | None = None  # the disk tier reads its blocks, and its ancestors', until this is done
    lacks_drafts: bool = False  # it was imported without the drafter's state

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def path(self) -> list["Node"]:
        """From a root's child down to this node."""
        nodes, node = [], self
        while node.parent:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]


class RadixTree:
    """The cached prefixes, by their tokens. Each salt has a root of its own."""

    def __init__(self, allocator: Allocator, block_size_tokens: int) -> None:
        self.nodes: dict[Node, None] = {}  # all but the roots; a dict, so that ties break alike in every run
        self.num_blocks = 0  # a block that two nodes cover counts twice
        self._roots: dict[str, Node] = {}
        self._salts: dict[Node, str] = {}
        self._allocator, self._block_size = allocator, block_size_tokens

    def match(self, salt: str, tokens: list[int], limit: int) -> tuple[Node | None, int]:
        """How many tokens match, up to `limit`, and the node that has the last of them."""
        node, length = self._roots.get(salt), 0
        while node and length == node.end < limit and (child := node.children.get(tokens[length])):
            node, length = child, min(length + common_length(child.tokens, tokens, length), limit)
        return node, length

    def block_table(self, node: Node) -> list[int]:
        table: list[int] = []
        for step in node.path():
            table[step.start // self._block_size :] = step.blocks
        return table

    def insert(self, salt: str, tokens: list[int], length: int, blocks: Sequence[int]) -> Node:
        """The node that ends after `length` tokens. Where the tree has the tokens already, it keeps its own blocks."""
        if salt not in self._roots:
            self._roots[salt] = Node(None, 0, [], [])
            self._salts[self._roots[salt]] = salt
        node, matched = self.match(salt, tokens, length)
        assert node
        node = self.split(node, matched)
        if matched == length:
            return node
        covering = list(blocks[matched // self._block_size : -(-length // self._block_size)])
        self._allocator.retain(covering)
        self.num_blocks += len(covering)
        leaf = node.children[tokens[matched]] = Node(node, matched, tokens[matched:length], covering)
        self.nodes[leaf] = None
        return leaf

    def split(self, node: Node, position: int) -> Node:
        """The node that ends at this position, within `node`'s span. `node` keeps the rest."""
        if position == node.end:
            return node
        assert node.parent
        size, first_block = position - node.start, node.start // self._block_size
        blocks = node.blocks[: -(-position // self._block_size) - first_block]
        upper = Node(node.parent, node.start, node.tokens[:size], blocks, {node.tokens[size]: node})
        upper.used_at, upper.lacks_drafts = node.used_at, node.lacks_drafts
        node.parent.children[node.tokens[0]] = upper
        node.parent, node.start, node.tokens = upper, position, node.tokens[size:]
        node.blocks = node.blocks[position // self._block_size - first_block :]
        if position % self._block_size:
            self._allocator.retain(node.blocks[:1])
            self.num_blocks += 1
        self.nodes[upper] = None
        return upper

    def remove(self, leaf: Node) -> None:
        parent = leaf.parent
        assert parent
        self._allocator.release(leaf.blocks)
        self.num_blocks -= len(leaf.blocks)
        del parent.children[leaf.tokens[0]], self.nodes[leaf]
        leaf.parent = None
        if parent in self._salts and not parent.children:
            del self._roots[self._salts.pop(parent)]

    def merge_into_child(self, node: Node) -> None:
        """Undoes a split."""
        [child], parent = node.children.values(), node.parent
        assert parent
        own = child.start // self._block_size - node.start // self._block_size
        self._allocator.release(node.blocks[own:])
        self.num_blocks -= len(node.blocks[own:])
        child.parent, child.start = parent, node.start
        child.tokens, child.blocks = node.tokens + child.tokens, node.blocks[:own] + child.blocks
        child.lacks_drafts |= node.lacks_drafts
        parent.children[child.tokens[0]] = child
        del self.nodes[node]
        node.parent = None
