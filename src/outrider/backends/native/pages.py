"""Views of pool memory, in the order of a `LayerCache`. The layouts are those of kv_page.h and delta_rule.h."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outrider.backends.native._native import BLOCK_TOKENS
from outrider.circuit import KvCache, LatentCache, RecurrentMatrix
from outrider.state import StateDtype

_ELEMENTS: dict[StateDtype, type[np.generic]] = {
    StateDtype.F32: np.float32,
    StateDtype.F16: np.float16,
    StateDtype.BF16: np.uint16,
    StateDtype.Q8: np.int8,
}
STATE_COLUMNS = 32


def kv_views(blocks: NDArray[np.uint8], cache: KvCache | LatentCache, dtype: StateDtype) -> list[NDArray[Any]]:
    """From one layer's [blocks, bytes] to its arrays, each [blocks, tokens, ...]."""
    if isinstance(cache, LatentCache):
        return _latent_views(blocks, cache, dtype)
    count, heads, dim = len(blocks), cache.heads, cache.head_dim
    pages = blocks.reshape(count, heads, -1)
    size = BLOCK_TOKENS * dim * np.dtype(_ELEMENTS[dtype]).itemsize
    k = pages[..., :size].view(_ELEMENTS[dtype]).reshape(count, heads, dim, BLOCK_TOKENS)
    v = pages[..., size : 2 * size].view(_ELEMENTS[dtype]).reshape(count, heads, BLOCK_TOKENS, dim)
    views = [k.transpose(0, 3, 1, 2), v.transpose(0, 2, 1, 3)]
    if dtype is StateDtype.Q8:
        scales = pages[..., 2 * size :].view(np.float32).reshape(count, heads, 2, BLOCK_TOKENS)
        views += list(scales.transpose(2, 0, 3, 1))
    return views


def _latent_views(blocks: NDArray[np.uint8], cache: LatentCache, dtype: StateDtype) -> list[NDArray[Any]]:
    size = BLOCK_TOKENS * (cache.latent_dim + cache.shared_dim) * np.dtype(_ELEMENTS[dtype]).itemsize
    rows = blocks[:, :size].view(_ELEMENTS[dtype]).reshape(len(blocks), BLOCK_TOKENS, -1)
    views: list[NDArray[Any]] = [rows[..., : cache.latent_dim], rows[..., cache.latent_dim :]]
    if dtype is StateDtype.Q8:
        views += list(blocks[:, size:].view(np.float32).reshape(len(blocks), 2, BLOCK_TOKENS).transpose(1, 0, 2))
    return views


def recurrent_panels(
    memory: NDArray[np.uint8], h: RecurrentMatrix, dtype: StateDtype
) -> Iterator[tuple[slice, NDArray[Any]]]:
    """Each panel's value columns, and its view [heads, key_dim, columns]."""
    heads = memory.view(_ELEMENTS[dtype]).reshape(h.heads, -1)
    for first in range(0, h.value_dim, STATE_COLUMNS):
        end = min(first + STATE_COLUMNS, h.value_dim)
        yield slice(first, end), heads[:, first * h.key_dim : end * h.key_dim].reshape(h.heads, h.key_dim, -1)
