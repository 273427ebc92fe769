"""How much of a GPU's memory a plan may take."""

import logging

from outrider.backends.registry import BACKENDS
from outrider.errors import OptionError
from outrider.loading.memory_plan import GpuBudget, MemoryPlan
from outrider.options import EngineOptions
from outrider.sizes import format_size, parse_size

_LEAST_MARGIN_BYTES = 512 << 20  # the driver keeps kernels and graphs there


def gpu_budget(options: EngineOptions) -> GpuBudget | None:
    """A size needs no GPU, so one can plan for a card that is elsewhere."""
    if not (kind := BACKENDS[options.backend].gpu):
        return None
    if isinstance(options.gpu_memory, int):
        return GpuBudget(options.gpu_memory)
    free_bytes, total_bytes = kind.memory(options.device)
    if options.gpu_memory:
        return GpuBudget(parse_size("gpu_memory", options.gpu_memory, total_bytes))
    return GpuBudget(max(0, free_bytes - max(free_bytes // 20, _LEAST_MARGIN_BYTES)))


def check_gpu_room(plan: MemoryPlan, free_bytes: int) -> None:
    """A `gpu_memory` that was given is planned for unseen. The card's full size is more than it ever has free."""
    if not plan.options.gpu_memory or plan.gpu_bytes <= free_bytes - _LEAST_MARGIN_BYTES:
        return
    facts = f"With this gpu_memory the model takes {format_size(plan.gpu_bytes)}, and the GPU has "
    advice = "Lower it, or leave it unset to fit. nvidia-smi lists the programs that hold the GPU's memory."
    if plan.gpu_bytes > free_bytes:
        raise OptionError(f"{facts}only {format_size(free_bytes)} free. {advice}")
    logging.getLogger(__name__).warning(
        "%s%s free. That may leave the driver too little for kernels and graphs. %s",
        *(facts, format_size(free_bytes), advice),
    )
