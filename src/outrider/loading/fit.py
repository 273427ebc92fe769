"""Chooses a capacity that fits the memory budget. Defaults shrink; a setting that was given is met or refused.

Weights are mapped only if no plan fits with all of them resident. A GPU leaves work to the CPU only if it must.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from outrider import host
from outrider.backends import BLOCK_TOKENS
from outrider.backends.registry import BACKENDS
from outrider.circuit import Circuit, KvCache, KvRing
from outrider.errors import OptionError
from outrider.loading.gpu_budget import gpu_budget
from outrider.loading.memory_plan import GpuBudget, MemoryPlan
from outrider.options import EngineOptions
from outrider.runner import Capacity
from outrider.sizes import format_size, parse_size
from outrider.speculation.drafter import DrafterSpec

# The defaults of max_seqs, prefill_chunk and max_draft_tokens, and what they shrink to.
_WIDTHS = ((8, 512, 16), (4, 256, 16), (2, 128, 16), (1, 64, 8), (1, 16, 4))
_ROOMY_CONTEXT = 4096  # below this, a longer context is worth more than a wider step
_SPLIT_KV_SHARE, _SPLIT_SNAPSHOTS = 16, 4  # a split model's KV gets a 16th of the GPU, and its cache 4 snapshots
_LEAST_CONTEXT = 64
_FEWEST_SLOTS = 2  # that rings may cut the default to, so that a long reply does not hold up all others
_LEAST_MARGIN_BYTES = 256 << 20
_MOST_DEFAULT_CACHE_BYTES = 4 << 30


def fit_memory(
    circuit: Circuit, options: EngineOptions, drafters: tuple[DrafterSpec, ...], budget: int | None = None
) -> MemoryPlan:
    """The plan of the text model. `budget` stands in for the options' own."""
    _check_context(circuit, options)
    budget = memory_budget(options) if budget is None else budget
    plan = _best_plan(circuit, options, drafters, budget, gpu_budget(options))
    if plan.gpu and plan.gpu_bytes > plan.gpu.size_bytes:
        raise _gpu_too_small(plan)
    if not plan.fits:
        raise _too_small(plan, drafters)
    _check_cache(plan)
    return plan


def memory_budget(options: EngineOptions) -> int:
    if options.memory is not None:
        return options.memory
    available = _available_bytes(options)
    return max(0, available - max(available // 10, _LEAST_MARGIN_BYTES))


def memory_warnings(plan: MemoryPlan) -> Iterator[str]:
    """What a user should know before a plan runs."""
    options, machine_bytes = plan.options, host.total_memory_bytes()
    yield from plan.passed_over
    if options.memory and options.budgets_host and options.memory > machine_bytes:
        yield (
            f"The memory budget is {format_size(options.memory)}, but this machine has {format_size(machine_bytes)}. "
            "If the model uses more than that, the system will slow down or end it. Leave the budget unset to fit."
        )
    if plan.mapped_bytes:
        smaller = (
            _fit_capacity(plan.circuit, replace(options, weights=weights), plan.drafters, plan.budget_bytes)
            for weights in BACKENDS[options.backend].small_weights
        )
        fitting = next((other for other in smaller if other.fits), None)
        yield (
            f"The model does not fit the memory budget of {format_size(plan.budget_bytes)}, so "
            f"{format_size(plan.mapped_bytes)} of its weights are mapped, and read from disk as they are needed."
            + (f" With {fitting.options.weights} weights, all would be resident." if fitting else "")
        )
    cache_bytes = plan.capacity.cache_blocks * plan.block_bytes
    if 0 < cache_bytes < plan.snapshot_bytes + plan.block_bytes:
        yield (
            f"The prefix cache's {format_size(cache_bytes)} cannot hold a prompt with its snapshot, which takes "
            f"{format_size(plan.snapshot_bytes)}, so no prompt will be reused. Set cache_memory to a few snapshots, "
            "or turn prefix_cache off."
        )


def _available_bytes(options: EngineOptions) -> int:
    if options.budgets_host:
        return host.available_memory_bytes()
    backend = BACKENDS[options.backend].open(options.device, options.threads, options.chosen_arithmetic)
    return backend.memory.available_bytes()


def _check_cache(plan: MemoryPlan) -> None:
    options = plan.options
    given = "cache_memory" if options.cache_memory else "cache_dir" if options.cache_dir else None
    if not given or not options.prefix_cache or plan.capacity.cache_blocks:
        return
    if not plan.target.block_bytes:
        raise OptionError(f"{given} is given, but a model with no attention layer has no prefix cache.")
    raise OptionError(
        f"{given} is given, but the prefix cache has no room for even one block. "
        f"Set cache_memory to at least {format_size(plan.block_bytes, round_up=True)}."
    )


def _check_context(circuit: Circuit, options: EngineOptions) -> None:
    context = options.max_context
    if context and context > circuit.max_context:
        raise OptionError(f"max_context is {context}, but this model's context is {circuit.max_context} tokens.")
    if context and options.kv_tokens and _blocks(options.kv_tokens) < _blocks(context):
        raise OptionError(
            f"kv_tokens is {options.kv_tokens}, which cannot hold one context of max_context {context}. "
            "Raise the first, or lower the second."
        )


def _best_plan(
    circuit: Circuit,
    options: EngineOptions,
    drafters: tuple[DrafterSpec, ...],
    budget_bytes: int,
    gpu: GpuBudget | None,
) -> MemoryPlan:
    """If nothing fits, the smallest plan that the options allow."""
    if gpu:
        return _fit_split(circuit, options, drafters, budget_bytes, gpu.size_bytes)
    resident = _fit_capacity(circuit, options, drafters, budget_bytes)
    if resident.fits:
        return resident
    mapped = _fit_mapped(circuit, options, drafters, budget_bytes)
    return mapped if mapped and mapped.has_entry else resident


def _fit_split(
    circuit: Circuit, options: EngineOptions, drafters: tuple[DrafterSpec, ...], budget_bytes: int, gpu_bytes: int
) -> MemoryPlan:
    """All on the GPU, if that leaves a roomy context. Else the least split that fits, or at last less capacity."""
    kind, roomy = BACKENDS[options.backend].gpu, min(_wanted_context(circuit, options), _ROOMY_CONTEXT)
    assert kind
    whole = _fit_capacity(circuit, options, drafters, budget_bytes, gpu=GpuBudget(gpu_bytes))
    if whole.fits and whole.drafters == drafters and whole.capacity.max_context >= roomy:
        return whole
    wanted = _with_modest_state(replace(whole, drafters=drafters), gpu_bytes)
    plans = [replace(wanted, gpu=GpuBudget(gpu_bytes, split)) for split in kind.splits(circuit.forward)]
    plan = plans[bisect_left(plans[:-1], True, key=lambda plan: plan.gpu_bytes <= gpu_bytes)]
    if not plan.fits:
        plan = _fit_capacity(circuit, options, drafters, budget_bytes, gpu=plan.gpu)
    return whole if whole.fits and not plan.fits else plan


def _with_modest_state(plan: MemoryPlan, gpu_bytes: int) -> MemoryPlan:
    """KV for one context, and a cache for one more. In a model that is split, state takes the place of weights."""
    options, block_bytes = plan.options, plan.block_bytes or 1
    tokens = max(gpu_bytes // _SPLIT_KV_SHARE // block_bytes * BLOCK_TOKENS, _ROOMY_CONTEXT)
    context = _wanted_context(plan.circuit, options)
    if plan.block_bytes and not (options.max_context or options.kv_tokens):
        context = min(context, tokens)
    cache_bytes = options.cache_memory or _blocks(context) * block_bytes + _SPLIT_SNAPSHOTS * plan.snapshot_bytes
    cache_blocks = cache_bytes // block_bytes if options.prefix_cache and plan.block_bytes else 0
    blocks = _blocks(options.kv_tokens or context)
    return replace(
        plan, capacity=replace(_capacity(options, context, *_WIDTHS[0]), kv_blocks=blocks, cache_blocks=cache_blocks)
    )


def _fit_mapped(
    circuit: Circuit, options: EngineOptions, drafters: tuple[DrafterSpec, ...], budget_bytes: int
) -> MemoryPlan | None:
    """The mapped weights get half of what the smallest plan leaves. None if there are none to map."""
    if not BACKENDS[options.backend].plan_disk or not options.is_on_cpu:
        return None
    least = _fit_capacity(circuit, options, drafters, 0, spare_bytes=0)
    if not least.mapped_bytes:
        return None
    return _fit_capacity(circuit, options, drafters, budget_bytes, max(0, budget_bytes - least.total_bytes) // 2)


def _fit_capacity(
    circuit: Circuit,
    options: EngineOptions,
    drafters: tuple[DrafterSpec, ...],
    budget_bytes: int,
    spare_bytes: int | None = None,
    gpu: GpuBudget | None = None,
) -> MemoryPlan:
    context = _wanted_context(circuit, options)
    attempts = [(drafters, width) for width in _WIDTHS]
    if any(drafter.is_optional for drafter in drafters):
        attempts.append((tuple(drafter for drafter in drafters if not drafter.is_optional), _WIDTHS[-1]))
    plans = [
        MemoryPlan(circuit, options, used, _capacity(options, context, *width), budget_bytes, spare_bytes, gpu)
        for used, width in attempts
    ]
    cache_bytes = _cache_bytes(plans[len(_WIDTHS) - 1])
    for plan in plans:
        plan = _cut_state(
            replace(plan, capacity=replace(plan.capacity, cache_blocks=cache_bytes and cache_bytes // plan.block_bytes))
        )
        if plan.fits and plan.capacity.max_context >= min(context, _ROOMY_CONTEXT):
            break
    return plan


def _wanted_context(circuit: Circuit, options: EngineOptions) -> int:
    return options.max_context or min(circuit.max_context, options.kv_tokens or circuit.max_context)


def _capacity(options: EngineOptions, context: int, seqs: int, chunk: int, depth: int) -> Capacity:
    """The last three are the defaults."""
    max_seqs = options.max_seqs or seqs
    blocks = _blocks(options.kv_tokens) if options.kv_tokens else max_seqs * _blocks(context)
    is_depth_given = options.draft_tokens or options.max_draft_tokens
    depth = options.draft_depth if is_depth_given else min(options.draft_depth, depth)
    return Capacity(context, max_seqs, min(options.prefill_chunk or chunk, max_seqs * context), blocks, depth)


def _cache_bytes(narrowest: MemoryPlan) -> int:
    """By default a quarter of the budget, but at most half of what the smallest plan leaves, in each memory."""
    options, capacity = narrowest.options, narrowest.capacity
    if not options.prefix_cache or not narrowest.target.block_bytes:
        return 0
    if options.cache_memory:
        return options.cache_memory
    least_tokens = options.kv_tokens or options.max_context or min(capacity.max_context, _LEAST_CONTEXT)
    least = _with_blocks(replace(narrowest, capacity=replace(capacity, cache_blocks=1)), _blocks(least_tokens))
    sizes = (
        min(use.budget_bytes // 4, -use.excess_bytes // 2) * least.block_bytes // use.block_bytes
        for use in least.uses
        if use.block_bytes
    )
    return max(0, min(_MOST_DEFAULT_CACHE_BYTES, *sizes))


def _with_blocks(plan: MemoryPlan, blocks: int) -> MemoryPlan:
    context = min(plan.capacity.max_context, blocks * BLOCK_TOKENS)
    return replace(plan, capacity=replace(plan.capacity, kv_blocks=blocks, max_context=context))


def _cut_state(plan: MemoryPlan) -> MemoryPlan:
    """As `_cut_kv`, but with fewer slots if their rings outweigh KV: a slot's may cost thousands of tokens."""
    cut, capacity, sizes = plan, plan.capacity, Counter[str]()
    for memory in range(len(plan.uses)):
        cut = _cut_kv(cut, memory)
    for pool in cut.target.state_without_cache.items:
        sizes[pool.kind] += pool.bytes
    is_crowded = cut.capacity.max_context < capacity.max_context and sizes[KvRing.pool] > sizes[KvCache.pool]
    if not is_crowded or plan.options.max_seqs or capacity.max_seqs <= _FEWEST_SLOTS:
        return cut
    halved = replace(capacity, max_seqs=capacity.max_seqs // 2, kv_blocks=capacity.kv_blocks // 2)
    return _cut_state(replace(plan, capacity=halved))


def _cut_kv(plan: MemoryPlan, memory: int) -> MemoryPlan:
    """The plan with as many of its blocks as fit that one of its `uses`, and a context that they hold."""
    if plan.options.kv_tokens or plan.uses[memory].excess_bytes <= 0:
        return plan
    least = _with_blocks(plan, _blocks(plan.options.max_context or min(plan.capacity.max_context, _LEAST_CONTEXT)))
    if (least_excess := least.uses[memory].excess_bytes) >= 0:
        return least
    # Bytes grow with blocks almost in a line, so cutting by the slope from `least` takes only a few rounds.
    while (excess := plan.uses[memory].excess_bytes) > 0:
        spare_blocks = plan.capacity.kv_blocks - least.capacity.kv_blocks
        change = -excess * spare_blocks // (excess - least_excess)
        plan = _with_blocks(plan, plan.capacity.kv_blocks + change)
    return plan


def _too_small(plan: MemoryPlan, drafters: tuple[DrafterSpec, ...]) -> OptionError:
    options = plan.options
    source = "the memory budget" if options.memory else "the available memory, less a margin,"
    needed = format_size(plan.total_bytes, round_up=True)
    sentences = [
        f"With these settings the model needs at least {needed}, of which its {'resident ' * bool(plan.mapped_bytes)}"
        f"weights take {format_size(plan.target.resident_bytes)}, but {source} is {format_size(plan.budget_bytes)}."
    ]
    if plan.gpu:
        sentences.append(f"That is the host's share, beside {format_size(plan.gpu_bytes)} on the GPU.")
    mapped = None if plan.mapped_bytes else _fit_mapped(plan.circuit, options, drafters, plan.budget_bytes)
    if mapped and mapped.fits:
        sentences.append("Some weights could stay on disk, but the weight cache is off, or its limit is too low.")
    fixes, machine_bytes = list(_what_fits(plan)), host.total_memory_bytes()
    if not options.budgets_host or parse_size("memory", needed, 0) <= machine_bytes:
        fixes.insert(0, f"memory={needed.replace(' ', '')}")
    else:
        sentences.append(f"This machine has {format_size(machine_bytes)} in all.")
    if fixes:
        sentences.append(f"It would fit with {' or '.join(fixes)}.")
    return OptionError(" ".join(sentences))


def _gpu_too_small(plan: MemoryPlan) -> OptionError:
    assert plan.gpu
    needed, is_given = format_size(plan.gpu_bytes, round_up=True), bool(plan.options.gpu_memory)
    fixes = [f"gpu_memory={needed.replace(' ', '')}"] * is_given + list(_what_fits(plan))
    return OptionError(
        f"Even with all its layers on the CPU, the model needs {needed} of the GPU, for its LM head and its steps, but "
        f"{'gpu_memory' if is_given else 'what is free, less a margin,'} is {format_size(plan.gpu.size_bytes)}. "
        + "nvidia-smi lists the programs that hold its memory. " * (not is_given)
        + f"It would fit with {' or '.join(fixes)}. " * bool(fixes)
        + f"Without backend={plan.options.backend}, the model runs on the CPU."
    )


def _what_fits(plan: MemoryPlan) -> Iterator[str]:
    options, budgets = plan.options, (plan.budget_bytes, plan.gpu)
    if options.cache_memory:
        other = _best_plan(plan.circuit, replace(options, cache_memory=None), plan.drafters, *budgets)
        if other.fits:
            cache_bytes = other.capacity.cache_blocks * other.block_bytes
            yield f"cache_memory={cache_bytes}" if cache_bytes else "prefix_cache=False"
    given = [name for name in ("max_context", "kv_tokens", "max_seqs", "prefill_chunk") if getattr(options, name)]
    free = replace(options, max_context=None, kv_tokens=None, max_seqs=None, prefill_chunk=None)
    for weights in dict.fromkeys([options.weights, *BACKENDS[options.backend].small_weights]):
        other = _best_plan(plan.circuit, replace(free, weights=weights), plan.drafters, *budgets)
        if other.fits:
            values = vars(other.capacity) | {"kv_tokens": other.capacity.kv_blocks * BLOCK_TOKENS}
            changes = [f"{name}={values[name]}" for name in given if values[name] < getattr(options, name)]
            yield " and ".join([f"weights={weights}"] * (weights != options.weights) + changes)
            return
    if plan.drafters:
        plain = _best_plan(plan.circuit, replace(options, speculate="off"), (), *budgets)
        if plain.fits:
            yield "speculate=off"


def _blocks(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_TOKENS)
