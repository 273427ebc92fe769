"""The prefix cache: a radix tree over KV blocks and snapshots of recurrent state, with a tier on disk."""

from outrider.cache.disk import DiskTier
from outrider.cache.index import CacheIndex, Hit
from outrider.cache.prefix_cache import PrefixCache
from outrider.cache.storage import Storage

__all__ = ["CacheIndex", "DiskTier", "Hit", "PrefixCache", "Storage"]
