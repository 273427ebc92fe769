"""The native backend's memory: NumPy arrays, with state in the layouts of kv_page.h and delta_rule.h."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from outrider import host
from outrider.backends import BLOCK_TOKENS, Buffer, Bytes
from outrider.backends.state_layout import StateLayout
from outrider.circuit import KvCache, KvRing, LatentCache, RecurrentMatrix, State
from outrider.circuit.states import Array, StateDtype

_PANEL_COLUMNS = 32  # of a recurrent matrix


class NativeMemory(StateLayout):
    """Host memory, in which a `Buffer` is a NumPy array."""

    def available_bytes(self) -> int:
        return host.available_memory_bytes()

    def reserve(self, *shape: int) -> Buffer:
        return host.reserve(int(np.prod(shape, dtype=object))).reshape(shape)

    def view(self, buffer: Buffer, dtype: type[np.generic], *shape: int) -> Buffer:
        return _array(buffer).view(dtype).reshape(*shape)

    def read(self, buffer: Buffer) -> NDArray[Any]:
        return buffer  # type: ignore[return-value]  # a step reads often, and a cast is a call

    def copy(self, source: Buffer, target: Buffer) -> None:
        self.read(target)[...] = source

    def copy_as_bf16(self, source: Buffer, target: Buffer, rows: Sequence[int]) -> None:
        self.read(target)[rows] = (self.read(source).view(np.uint32) + 0x8000) >> 16

    def split_kv(self, cache: KvCache, dtype: StateDtype, blocks: Buffer) -> tuple[Buffer, Buffer]:
        pages = _array(blocks).reshape(len(blocks), cache.heads, -1)
        key_bytes = BLOCK_TOKENS * cache.arrays(dtype)[0].size_bytes // cache.heads
        return pages[..., :key_bytes], pages[..., key_bytes:]

    def export_state(self, state: State, dtype: StateDtype, data: Bytes) -> list[Array]:
        if not isinstance(state, KvRing):
            return super().export_state(state, dtype, data)
        blocks = data.reshape(len(data) * state.capacity // BLOCK_TOKENS, -1)  # a ring's are laid out as a pool's
        arrays = super().export_state(state.paged, dtype, blocks)
        return [array.reshape(len(data), state.capacity, *array.shape[1:]) for array in arrays]

    def import_state(self, state: State, dtype: StateDtype, arrays: Sequence[Array]) -> Bytes:
        if not isinstance(state, KvRing):
            return super().import_state(state, dtype, arrays)
        tokens = [array.reshape(-1, *array.shape[2:]) for array in arrays]
        return super().import_state(state.paged, dtype, tokens).reshape(len(arrays[0]), -1)

    def views(self, state: State, dtype: StateDtype, data: Bytes) -> list[list[Array]]:
        element = state.arrays(dtype)[0].dtype
        match state:
            case KvCache():
                return [[view] for view in _kv_views(data, state, element)]
            case LatentCache():
                return [[view] for view in _latent_views(data, state, element)]
            case RecurrentMatrix():
                return [_panels(data, state, element)]
        return super().views(state, dtype, data)


def _array(buffer: Buffer) -> NDArray[Any]:
    """A subclass's buffers may be elsewhere, if they make views as NumPy's arrays do."""
    return cast("NDArray[Any]", buffer)


def _kv_views(blocks: Bytes, cache: KvCache, element: np.dtype[Any]) -> list[Array]:
    count, heads, dim = len(blocks), cache.heads, cache.head_dim
    pages = blocks.reshape(count, heads, blocks.shape[1] // heads)
    size = BLOCK_TOKENS * dim * element.itemsize
    k = pages[..., :size].view(element).reshape(count, heads, dim, BLOCK_TOKENS)
    v = pages[..., size : 2 * size].view(element).reshape(count, heads, BLOCK_TOKENS, dim)
    views = [k.transpose(0, 3, 1, 2), v.transpose(0, 2, 1, 3)]
    if element == np.int8:
        scales = pages[..., 2 * size :].view(np.float32).reshape(count, heads, 2, BLOCK_TOKENS)
        views += list(scales.transpose(2, 0, 3, 1))
    return views


def _latent_views(blocks: Bytes, cache: LatentCache, element: np.dtype[Any]) -> list[Array]:
    width = cache.latent_dim + cache.shared_dim
    size = BLOCK_TOKENS * width * element.itemsize
    rows = blocks[:, :size].view(element).reshape(len(blocks), BLOCK_TOKENS, width)
    views: list[Array] = [rows[..., : cache.latent_dim], rows[..., cache.latent_dim :]]
    if element == np.int8:
        views += list(blocks[:, size:].view(np.float32).reshape(len(blocks), 2, BLOCK_TOKENS).transpose(1, 0, 2))
    return views


def _panels(slots: Bytes, h: RecurrentMatrix, element: np.dtype[Any]) -> list[Array]:
    heads = slots.view(element).reshape(len(slots), 1, h.heads, -1)
    step = _PANEL_COLUMNS * h.key_dim
    starts = range(0, heads.shape[-1], step)
    return [heads[..., first : first + step].reshape(len(slots), 1, h.heads, h.key_dim, -1) for first in starts]
