"""Finds what the start-up cache holds of a model's files."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from outrider.backends.native.weight_cache import WeightCache
from outrider.checkpoints.usage import origin_of


def cache_folder() -> Path | None:
    """None if the cache is off."""
    return cache.folder if (cache := WeightCache.from_environment()) else None


def all_packed_copies() -> list[Path]:
    return cache.files_from([""]) if (cache := WeightCache.from_environment()) else []


def packed_copies(files: Iterable[Path]) -> list[Path]:
    """The entries, whole or partial, that were packed from these files as they are now."""
    cache, origins = WeightCache.from_environment(), set()
    for file in files:
        with suppress(OSError):
            origins.add(origin_of(file.stat()))
    return cache.files_from(origins) if cache else []
