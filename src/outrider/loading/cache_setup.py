"""Builds the prefix cache that a plan has room for."""

import os
from collections.abc import Sequence
from pathlib import Path

from outrider.backends import BLOCK_TOKENS
from outrider.cache import CacheIndex, DiskTier, PrefixCache, Storage
from outrider.cache.eviction import Costs, doubling_tokens
from outrider.errors import OptionError
from outrider.options import EngineOptions
from outrider.runner import ModelState, Runner
from outrider.speculation.drafter import DiskSpace, Drafter
from outrider.state.allocator import Allocator


def check_cache_dir(options: EngineOptions) -> None:
    if (path := _cache_dir(options)) and os.path.exists(path) and not path.is_dir():  # noqa: PTH110  # never raises
        raise OptionError(f"cache_dir must be a folder, but {os.fspath(path)!r} is a file.")


def open_cache(
    options: EngineOptions, runner: Runner, drafters: Sequence[Drafter], warned: set[str]
) -> PrefixCache | None:
    plan = runner.plan
    if not plan.capacity.cache_blocks:
        return None
    target = ModelState(runner)
    storage = Storage(
        runner.memory, [target, *(state for drafter in drafters for state in drafter.cached_states(target))]
    )
    allocator = Allocator(plan.capacity.kv_blocks + plan.capacity.cache_blocks)
    costs = Costs(storage.snapshot_blocks, doubling_tokens(plan.circuit))
    index = CacheIndex(allocator, BLOCK_TOKENS, plan.capacity.cache_blocks, costs, options.cache_alpha)
    path = _cache_dir(options)
    was_found = bool(plan.circuit.draft_source) and not options.draft_head  # no one chose to start cold for it
    disk = DiskTier(path, options.disk_limit_bytes, storage, warned, needs_drafts=not was_found) if path else None
    return PrefixCache(allocator, index, storage, disk)


def disk_space(options: EngineOptions) -> DiskSpace | None:
    if not options.cache_dir:
        return None
    path = os.path.expanduser(options.cache_dir)  # noqa: PTH111  # leaves an unknown user as it is
    return DiskSpace(Path(path).absolute(), options.disk_limit_bytes)


def _cache_dir(options: EngineOptions) -> Path | None:
    return disk.path if options.prefix_cache and (disk := disk_space(options)) else None
