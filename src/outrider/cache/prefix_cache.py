"""The prefix cache as the engine uses it."""

from collections.abc import Sequence

import numpy as np

from outrider.backends import BLOCK_TOKENS
from outrider.cache.disk import DiskTier, Prefix
from outrider.cache.index import CacheIndex, Hit
from outrider.cache.storage import Storage
from outrider.cache.tree import Node
from outrider.errors import BlobError, RequestError
from outrider.runner import ModelState
from outrider.sizes import format_size
from outrider.state.allocator import Allocator
from outrider.state.frames import frame, unframe

_PREFIX_TAG, _PART_TAG = b"PRFX", b"PART"


class PrefixCache:
    """Keeps the state of earlier sequences: the index, the bytes behind it and the disk tier, in step.

    Only the engine's thread may use it.
    """

    def __init__(self, allocator: Allocator, index: CacheIndex, storage: Storage, disk: DiskTier | None) -> None:
        self.allocator, self.index, self.disk = allocator, index, disk
        self.has_snapshots = bool(storage.snapshot_blocks)
        self._storage = storage

    def close(self) -> None:
        if self.disk:
            self.disk.close()

    def restore(self, hit: Hit, blocks: Sequence[int], slot: int) -> None:
        """Gives a sequence the state of a hit.

        `blocks` begin with the hit's own. Where one differs, it gets a copy.
        """
        if hit.node:
            self.index.use(hit.node)
            last = (hit.length - 1) // BLOCK_TOKENS
            if (cached := self.index.tree.block_table(hit.node)[last]) != blocks[last]:
                self._storage.copy_bytes(self._storage.pages([cached]), self._storage.pages([blocks[last]]))
            self._storage.copy_bytes(self._storage.pages(hit.node.snapshot), self._storage.slot(slot))
        else:  # a head has no row at position 0, so what another request left there would be exported and saved
            for state in self._storage.states[1:]:
                self._storage.clear(state, blocks[:1])

    def store(self, prefix: Prefix, slot: int, resume_points: Sequence[int]) -> None:
        """Keeps the slot's state, which is that after all these tokens. The disk also gets the `resume_points`."""
        node, is_new = self.index.add(prefix.salt, prefix.tokens, len(prefix.tokens), prefix.blocks)
        if node and is_new:
            self._storage.copy_bytes(self._storage.slot(slot), self._storage.pages(node.snapshot))
        if node:
            self._save(node, prefix, resume_points)

    def renew(self, salt: str, tokens: list[int]) -> None:
        """Tells the disk of a hit in memory. It would otherwise take the busiest snapshots for the stalest."""
        if self.disk and (hit := self.index.find(salt, tokens, len(tokens))).node and hit.length == len(tokens):
            self._save(hit.node, Prefix(salt, tokens, ()), [hit.length])

    def export(self, salt: str, tokens: list[int]) -> bytes | None:
        """The blob of the state after all these tokens, or None if the cache does not hold it."""
        hit = self.index.find(salt, tokens, len(tokens))
        if not hit.node or hit.length < len(tokens):
            return None
        blocks = self.index.tree.block_table(hit.node)[: -(-len(tokens) // BLOCK_TOKENS)]
        states = [
            frame(
                _PART_TAG,
                [
                    state.fingerprint,
                    *state.read_kv(blocks, len(tokens)),
                    *state.snapshot_to_sections(snapshot, len(tokens)),
                ],
            )
            for state, snapshot in zip(
                self._storage.states, self._storage.read_snapshot(hit.node.snapshot), strict=True
            )
        ]
        return frame(
            _PREFIX_TAG, [np.array(tokens, "<u4").tobytes(), *states[: 1 if _lacks_drafts(hit.node) else None]]
        )

    def import_(self, salt: str, blob: bytes) -> int:
        tokens, states = self._parse(blob)
        num_blocks = -(-len(tokens) // BLOCK_TOKENS)
        if num_blocks + self._storage.snapshot_blocks > self.index.budget_blocks:
            raise self.too_small(len(tokens))
        self.index.make_room(num_blocks + self._storage.snapshot_blocks)
        blocks = [self.allocator.take() for _ in range(num_blocks)]
        try:
            snapshots = []
            for state in self._storage.states:
                if state in states:
                    state.write_kv(blocks, len(tokens), states[state][: state.num_kv_sections])
                    snapshots.append(state.snapshot_from_sections(states[state][state.num_kv_sections :], len(tokens)))
                else:  # the drafts will be worse, and the tokens the same
                    snapshots.append(np.zeros(state.snapshot_bytes, np.uint8))
                    self._storage.clear(state, blocks)
            # Blocks that the tree turns out to have already go back before the snapshot takes its own.
            leaf = self.index.tree.insert(salt, tokens, len(tokens), blocks)
        finally:
            self.allocator.release(blocks)
        leaf.lacks_drafts |= len(states) < len(self._storage.states)
        node, is_new = self.index.add(salt, tokens, len(tokens), ())
        if not node:
            raise self.too_small(len(tokens))
        if is_new:
            self._storage.copy_bytes(snapshots, self._storage.pages(node.snapshot))
        self._save(node, Prefix(salt, tokens, ()), [len(tokens)])
        return len(tokens)

    def _parse(self, blob: bytes) -> tuple[list[int], dict[ModelState, list[memoryview]]]:
        _, sections = unframe(blob, _PREFIX_TAG)
        if not sections or not sections[0] or len(sections[0]) % 4:
            raise BlobError("The blob is damaged: it has no tokens.")
        stored = {bytes(own[0]): own[1:] for section in sections[1:] if (own := unframe(section, _PART_TAG)[1])}
        if self._storage.states[0].fingerprint not in stored:
            raise BlobError(
                "The blob comes from another model or operating system, or from other weights, kv_cache_dtype, "
                "ssm_h_storage or kernels." + self._storage.states[0].mismatch_advice
            )
        states = {state: stored[state.fingerprint] for state in self._storage.states if state.fingerprint in stored}
        return np.frombuffer(sections[0], "<u4").tolist(), states

    def _save(self, node: Node, prefix: Prefix, resume_points: Sequence[int]) -> None:
        if self.disk:
            prefix = prefix._replace(blocks=self.index.tree.block_table(node))
            saving = self.disk.save(prefix, resume_points, node.snapshot, target_only=_lacks_drafts(node))
            node.saving = saving or node.saving

    def too_small(self, num_tokens: int) -> RequestError:
        budget = format_size(self.index.budget_blocks * self._storage.block_bytes)
        return RequestError(f"The state of {num_tokens} tokens does not fit the cache's {budget}. Raise cache_memory.")


def _lacks_drafts(node: Node) -> bool:
    return any(step.lacks_drafts for step in node.path())
