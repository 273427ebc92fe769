"""Gives drafters the memory that a finished plan can spare. That costs a model no context and no resident weight."""

from dataclasses import replace

from outrider.backends import BLOCK_TOKENS
from outrider.loading.memory_plan import MemoryPlan

_SHARE = 16  # of the KV pool beyond one context, and of the prefix cache beyond a few snapshots
_KEPT_SNAPSHOTS = 4


def fit_spare(plan: MemoryPlan) -> MemoryPlan:
    """The plan with its drafters grown, and without those that would be too small to run."""
    for spec in plan.drafters:
        if wanted_bytes := spec.wanted_spare_bytes:
            roomier = _make_room(plan, wanted_bytes)
            grown = spec.with_spare(min(wanted_bytes, -roomier.uses[0].excess_bytes))
            drafters = tuple(filter(None, (grown if other is spec else other for other in plan.drafters)))
            plan = replace(roomier if grown else plan, drafters=drafters)
    return plan


def _make_room(plan: MemoryPlan, size_bytes: int) -> MemoryPlan:
    """Takes what the budget lacks from the KV pool, and then from the prefix cache. A size that was given stays."""
    capacity, options, host = plan.capacity, plan.options, plan.uses[0]
    if not host.block_bytes or (missing := -(-(size_bytes + host.excess_bytes) // host.block_bytes)) <= 0:
        return plan
    spare_kv = 0 if options.kv_tokens else capacity.kv_blocks + capacity.max_context // -BLOCK_TOKENS
    kept = _KEPT_SNAPSHOTS * -(-plan.snapshot_bytes // plan.block_bytes)
    spare_cache = 0 if options.cache_memory else max(capacity.cache_blocks - kept, 0)
    from_kv = min(missing, spare_kv // _SHARE)
    from_cache = min(missing - from_kv, spare_cache // _SHARE)
    cut = replace(capacity, kv_blocks=capacity.kv_blocks - from_kv, cache_blocks=capacity.cache_blocks - from_cache)
    return replace(plan, capacity=cut)
