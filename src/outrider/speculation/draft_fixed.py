"""The MTP head's buffers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from outrider.backends import Chunk, Floats
from outrider.backends.native import BLOCK_TOKENS
from outrider.circuit import KvCache
from outrider.host import reserve
from outrider.runner import Runner, RunnerPlan
from outrider.state.plan import PlanItem

_RARE_ROWS = 512


@dataclass(frozen=True)
class DraftFixed:
    """Allocated once, from the plan."""

    embed: NDArray[np.uint16]  # [slots, rare rows, width] in bf16: the LM head's rows for each context's rare tokens
    hidden: Floats  # [slots, rows, width]: the target's hidden states that the head has yet to read
    meta: list[Chunk]  # of a draft step, one per row
    k_pool: NDArray[np.uint8]  # [blocks, heads, bytes]
    v_pool: NDArray[np.uint8]  # likewise; in q8, the scales of both follow the values
    block_size: int  # tokens
    cache_stride: int  # bytes from one block to the next
    vocab: int  # how many tokens every draft scores
    rows: int | None  # the most sequences in one draft step; None drafts one at a time

    @staticmethod
    def plan(target: RunnerPlan) -> PlanItem:
        """What it takes beyond the runner's pools."""
        rows = _rare_rows(target)
        return PlanItem(
            "draft_vocab", target.capacity.max_seqs * rows * target.circuit.width * 2, f"{rows} rare tokens per slot"
        )

    @classmethod
    def allocate(cls, runner: Runner) -> Self:
        plan, pool = runner.plan, runner.pools["draft_kv"]
        assert plan.circuit.draft
        assert plan.draft_vocab
        slots, width = plan.capacity.max_seqs, plan.circuit.width
        [cache] = [state for state in plan.circuit.draft.states if isinstance(state, KvCache)]
        pages = pool.reshape(len(pool), cache.heads, -1)
        key_bytes = pages.shape[2] // 2 // (BLOCK_TOKENS * cache.head_dim) * BLOCK_TOKENS * cache.head_dim
        return cls(
            embed=reserve(cls.plan(plan).bytes).view(np.uint16).reshape(slots, _rare_rows(plan), width),
            hidden=runner.pools["verify_hidden"].view(np.float32).reshape(slots, -1, width),
            meta=[Chunk((), 0, 0, (), 0, 0)] * slots,
            k_pool=pages[:, :, :key_bytes],
            v_pool=pages[:, :, key_bytes:],
            block_size=BLOCK_TOKENS,
            cache_stride=pool.shape[1],
            vocab=plan.draft_vocab,
            rows=slots if slots > 1 else None,
        )

    def meta_rows(self, count: int) -> Sequence[Chunk]:
        """The metadata of a step of `count` rows."""
        if not 1 <= count <= (self.rows or 1):
            raise ValueError(f"A draft step takes 1 to {self.rows or 1} rows, not {count}.")
        return self.meta[:count]


def _rare_rows(target: RunnerPlan) -> int:
    return min(_RARE_ROWS, target.circuit.vocab_size - (target.draft_vocab or 0))
