"""Chooses a model's share of a budget that several models use. What else is loaded plays no part."""

from contextlib import suppress
from dataclasses import replace

from outrider.backends import BLOCK_TOKENS
from outrider.errors import OptionError
from outrider.loading.fit import memory_budget
from outrider.loading.gpu_budget import gpu_budget
from outrider.loading.load import plan_memory
from outrider.loading.memory_plan import MemoryPlan
from outrider.loading.model_files import ModelFiles
from outrider.options import EngineOptions

_LEAST_TOKENS = 4096  # of context, and of prefix cache, that a share must leave
_LEAST_SNAPSHOTS, _LEAST_SEQS, _LEAST_CHUNK = 2, 4, 256
_GROWTH = 1.5


def with_fixed_budgets(options: EngineOptions) -> EngineOptions:
    """The options with what is free now as their budgets, or each model would count the others' memory as gone."""
    gpu = gpu_budget(options)
    return replace(options, memory=max(1, memory_budget(options)), gpu_memory=gpu and max(1, gpu.size_bytes))


def plan_share(files: ModelFiles, options: EngineOptions) -> MemoryPlan:
    """A plan within the model's share, which its own `options` hold as their budgets.

    The share is its weights, and half of what those leave but at most a quarter of the budget. It grows while the model
    lacks more than room for state, beside what the whole budget would give it.
    """
    whole = plan_memory(files, options)
    if whole.mapped_bytes or whole.cpu_work:
        return whole
    budgets = [use.budget_bytes for use in whole.uses]
    weights = [sum(i.bytes for i in items if i.name.endswith("weights")) for items in (whole.items, whole.gpu_items)]
    pairs, factor = list(zip(budgets, weights, strict=False)), 1.0
    rooms = [max(1, min(budget // 4, (budget - size) // 2)) for budget, size in pairs]
    while (
        shares := [min(budget, size + int(factor * room)) for (budget, size), room in zip(pairs, rooms, strict=True)]
    ) != budgets:
        with suppress(OptionError):
            plan = plan_memory(files, replace(options, memory=shares[0], gpu_memory=shares[1] if whole.gpu else None))
            if _is_as_good(plan, whole):
                return plan
        factor *= _GROWTH
    return whole


def _is_as_good(plan: MemoryPlan, whole: MemoryPlan) -> bool:
    """The size of images matters most: it would change the answers."""
    cache_bytes = _LEAST_TOKENS // BLOCK_TOKENS * plan.block_bytes + _LEAST_SNAPSHOTS * plan.snapshot_bytes
    return (
        not (plan.mapped_bytes or plan.cpu_work)
        and _image_tokens(plan) == _image_tokens(whole)
        and _drafters(plan) == _drafters(whole)
        and plan.capacity.max_context >= min(whole.capacity.max_context, _LEAST_TOKENS)
        and plan.capacity.max_seqs >= min(whole.capacity.max_seqs, _LEAST_SEQS)
        and plan.capacity.prefill_chunk >= min(whole.capacity.prefill_chunk, _LEAST_CHUNK)
        and _cache_bytes(plan) >= min(_cache_bytes(whole) // 4, cache_bytes)
    )


def _drafters(plan: MemoryPlan) -> list[str]:
    return [drafter.label for drafter in plan.drafters if not drafter.lives_on_spare]


def _image_tokens(plan: MemoryPlan) -> int:
    return 0 if isinstance(plan.vision, str) else plan.vision.processor.max_tokens


def _cache_bytes(plan: MemoryPlan) -> int:
    return plan.capacity.cache_blocks * plan.block_bytes
