"""Finds room for a vision tower. By default it costs a model no context, no speed and no resident weight."""

import logging
from collections.abc import Iterator
from dataclasses import replace

from outrider.backends import BLOCK_TOKENS
from outrider.checkpoints.checkpoint import OnDownload
from outrider.errors import CheckpointError, OptionError
from outrider.loading.fit import fit_memory
from outrider.loading.memory_plan import MemoryPlan
from outrider.loading.model_files import ModelFiles
from outrider.loading.tower_plan import TowerPlan
from outrider.models.layers.tower import Processor
from outrider.models.towers import NoTower, TowerFiles
from outrider.options import EngineOptions
from outrider.sizes import format_size
from outrider.speculation.drafter import DrafterSpec

_LEAST_TOKENS = 256  # that the default limit on an image is cut to
_USUAL_TOKENS = 2048  # a screenshot's. Room for larger images is not worth any of the prefix cache's


def fit_tower(files: ModelFiles, plan: MemoryPlan, drafters: tuple[DrafterSpec, ...]) -> MemoryPlan:
    """The plan with the model's tower, or with the reason why there is none."""
    options = plan.options
    if options.vision == "off":
        return replace(plan, vision="vision is off")
    wanted = _asking_option(options)
    try:
        found = files.find_tower(options.vision)
        towers = [TowerPlan(found, each, options, plan.capacity.max_context) for each in _processors(found, plan)]
        if fitted := next(filter(None, (_make_room(plan, tower) for tower in towers)), None):
            return fitted
    except CheckpointError as error:
        if not wanted:  # a text model must run, whatever is wrong with its tower
            return replace(plan, vision=str(error).rstrip("."))
        if isinstance(error, NoTower):
            raise OptionError(f"{wanted} is given, but {files.name} cannot see images: {error}.") from None
        raise
    tower = next((tower for tower in towers if tower.processor.max_tokens <= _USUAL_TOKENS), towers[-1])
    needed_bytes = _with_tower(plan, tower).total_bytes - plan.total_bytes
    if not wanted:
        reason = f"its vision tower needs {format_size(needed_bytes)} more memory. Raise memory, or turn vision on"
        return replace(plan, vision=f"{reason} to make room by a shorter context", lacks_tower_room=True)
    try:
        smaller = fit_memory(plan.circuit, options, drafters, max(plan.budget_bytes - needed_bytes, 0))
    except OptionError as error:
        raise OptionError(f"The vision tower takes {format_size(needed_bytes)} of the budget. {error}") from None
    fitted = _make_room(
        replace(smaller, budget_bytes=plan.budget_bytes), replace(tower, max_context=smaller.capacity.max_context)
    )
    if fitted is None:
        raise OptionError("The GPU has no room for a whole image in one step. Lower max_image_tokens or max_context.")
    return fitted


def download_tower(files: ModelFiles, plan: MemoryPlan, on_download: OnDownload) -> MemoryPlan:
    """Fetches the plan's tower now, as no request may start a download. By default, the model also runs without."""
    if isinstance(plan.vision, str):
        return plan
    try:
        plan.vision.files.download(on_download)
    except CheckpointError as error:
        if _asking_option(plan.options):
            raise
        reason = "its mmproj file could not be downloaded. Turn vision on to try again"
        logging.getLogger(__name__).warning("%s cannot see images: %s. %s", files.name, reason, error)
        files.use_images(reason)
        return replace(plan, vision=reason)
    return plan


def _asking_option(options: EngineOptions) -> str | None:
    """The option by which the user has asked for images."""
    return "vision" if options.vision else "max_image_tokens" if options.max_image_tokens else None


def _processors(found: TowerFiles, plan: MemoryPlan) -> Iterator[Processor]:
    """The one for the limit that is given. By default the model's own, and then those for smaller images.

    A default limit is below the context, so that a large photo is scaled down and not refused.
    """
    processor, limit = found.tower.processor, plan.options.max_image_tokens
    if limit:
        processor = processor.limited(limit)
        if processor.max_tokens > limit:
            raise OptionError(f"max_image_tokens is {limit}, but this model's images take {processor.max_tokens}.")
    while not limit and processor.max_tile_tokens >= 2 * _LEAST_TOKENS:
        if processor.max_tokens < plan.capacity.max_context:
            yield processor
        processor = processor.limited(processor.max_tokens // 2)
    yield processor


def _with_tower(plan: MemoryPlan, tower: TowerPlan) -> MemoryPlan:
    image_rows = tower.tile_tokens if tower.files.tower.is_bidirectional else 0
    return replace(plan, vision=tower, capacity=replace(plan.capacity, image_rows=image_rows))


def _make_room(plan: MemoryPlan, tower: TowerPlan) -> MemoryPlan | None:
    """Takes what the tower lacks from the KV pool, down to one context, and then from half of the prefix cache.

    A size that was given stays.
    """
    plan, options = _with_tower(plan, tower), plan.options
    if plan.fits:
        return plan
    capacity, short = plan.capacity, [use for use in plan.uses if use.excess_bytes > 0]
    missing = max(-(-use.excess_bytes // (use.block_bytes or 1)) for use in short)
    spare_kv = 0 if options.kv_tokens else capacity.kv_blocks + capacity.max_context // -BLOCK_TOKENS
    may_cut_cache = not options.cache_memory and tower.processor.max_tokens <= _USUAL_TOKENS
    from_kv = min(missing, spare_kv)
    from_cache = min(missing - from_kv, capacity.cache_blocks // 2 * may_cut_cache)
    cut = replace(capacity, kv_blocks=capacity.kv_blocks - from_kv, cache_blocks=capacity.cache_blocks - from_cache)
    plan = replace(plan, capacity=cut)
    return plan if plan.fits else None
