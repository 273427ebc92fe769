"""The MTP head's buffers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from outrider.backends import BLOCK_TOKENS, Buffer, Chunk
from outrider.circuit import KvCache
from outrider.runner import Runner, RunnerPlan
from outrider.speculation.drafters.draft_vocabulary import plan_rare_rows, reserve_rare_rows
from outrider.speculation.drafters.mtp_graphs import num_scored
from outrider.state.plan import HIDDEN_POOL, PlanItem


@dataclass(frozen=True)
class DraftFixed:
    """The MTP head's buffers, in the backend's memory. They are allocated once, from the plan.

    A GPU's chain of drafts is bound to their addresses.
    """

    embed: Buffer  # [slots, rare rows, width] in bf16: the LM head's rows for each context's rare tokens
    hidden: Buffer  # [slots, rows, width]: the target's hidden states that the head has yet to read
    meta: list[Chunk]  # of a draft step, one per row
    k_pool: Buffer  # [blocks, ...]: the bytes of the head's keys
    v_pool: Buffer  # likewise; in q8, the scales of both follow the values. A latent is both key and value
    block_size: int  # tokens
    cache_stride: int  # bytes from one block to the next
    vocab: int  # how many tokens every draft scores
    rows: int | None  # the most sequences in one draft step; None drafts one at a time

    @staticmethod
    def plan(target: RunnerPlan) -> PlanItem:
        """What it takes beyond the runner's pools."""
        return plan_rare_rows(target)

    @classmethod
    def allocate(cls, runner: Runner) -> Self:
        plan, memory = runner.plan, runner.memory
        assert plan.circuit.draft
        slots = plan.capacity.max_seqs
        [cache] = plan.circuit.draft.states
        blocks, dtype = runner.state.kept[cache.name], cache.dtype(plan.layout.workload.formats)
        k_pool, v_pool = memory.split_kv(cache, dtype, blocks) if isinstance(cache, KvCache) else (blocks, blocks)
        return cls(
            embed=reserve_rare_rows(runner),
            hidden=memory.view(runner.pools[HIDDEN_POOL], np.float32, slots, -1, plan.circuit.draft_width),
            meta=[Chunk((), 0, 0, (), 0, 0)] * slots,
            k_pool=k_pool,
            v_pool=v_pool,
            block_size=BLOCK_TOKENS,
            cache_stride=blocks.shape[1],
            vocab=num_scored(plan),
            rows=slots if slots > 1 else None,
        )

    def meta_rows(self, count: int) -> Sequence[Chunk]:
        """The metadata of a step of `count` rows."""
        if not 1 <= count <= (self.rows or 1):
            raise ValueError(f"A draft step takes 1 to {self.rows or 1} rows, not {count}.")
        return self.meta[:count]
