"""Attention: one launch for the partial softmaxes of spans of keys, and a stage that merges them."""

import ctypes
from ctypes import c_float, c_int32, c_void_p
from typing import NamedTuple

import numpy as np

from outrider.backends.cuda.arrays import DeviceArray
from outrider.backends.cuda.builder import Builder, ceil_div
from outrider.backends.cuda.instructions.kv_cache import KvLayer, Ring, element_type, kv_layer
from outrider.backends.cuda.instructions.row_fusion import Stage, add_stage
from outrider.backends.cuda.instructions.temporaries import kept_partials
from outrider.backends.cuda.kernel import MOST_SHARED_BYTES, Kernel
from outrider.backends.cuda.operands import Rows, rows_of
from outrider.backends.native._native import SPAN_TOKENS, Format

_KV_BUFFER_BYTES, _LATENT_BUFFER_BYTES = 8 << 10, 12 << 10  # as in kernels/page_slices.cuh
_NOTES_BYTES = 2 << 10  # the kernel's static shared memory, at most
_MOST_BUFFERS = 8
_ENOUGH_BLOCKS = 384  # to fill any card


class _Partials(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("counts", c_void_p), ("heads", c_int32), ("capacity", c_int32), ("dim", c_int32))


class _Attention(ctypes.Structure):
    _fields_ = (
        *((name, Rows) for name in ("q", "shared_q", "relative", "distances", "chosen")),
        ("cache", KvLayer),
        ("partials", _Partials),
        ("scale", c_float),
        ("first_position", c_int32),
        ("chosen_group", c_int32),
        ("is_bidirectional", c_int32),
    )


class _MergeSpans(ctypes.Structure):
    _fields_ = (("partials", _Partials), ("sinks", Rows))


class _Pages(NamedTuple):
    slices: str  # their type in kernels/page_slices.cuh
    dim: int
    key_dim: int
    buffer_bytes: int


def attention(
    builder: Builder,
    q: DeviceArray,
    out: DeviceArray,
    blocks: DeviceArray,
    format: Format,
    heads: int,
    head_dim: int,
    scale: float,
    first_position: int,
    partials: DeviceArray,
    window: int = 0,
    ring: Ring | None = None,
    sinks: DeviceArray | None = None,
    bias: tuple[DeviceArray, DeviceArray] | None = None,
    chosen: tuple[DeviceArray, int] | None = None,
    bidirectional: bool = False,
) -> None:
    """The CPU's `partials` go unused: a GPU needs more room than they have."""
    cache = kv_layer(blocks, format, 2 * head_dim, heads, window, ring)
    op = _Attention(rows_of(q), cache=cache, scale=scale, first_position=first_position, is_bidirectional=bidirectional)
    if bias:
        op.relative, op.distances = map(rows_of, bias)
    if chosen:
        op.chosen, op.chosen_group = rows_of(chosen[0]), chosen[1]
    slices = f"KvSlices<{element_type(format)}, {head_dim}>"
    _attend(builder, op, _Pages(slices, head_dim, head_dim, _KV_BUFFER_BYTES), sinks, out)


def latent_attention(
    builder: Builder,
    q: DeviceArray,
    shared_q: DeviceArray,
    out: DeviceArray,
    blocks: DeviceArray,
    format: Format,
    latent_dim: int,
    shared_dim: int,
    scale: float,
    partials: DeviceArray,
    first_position: int = 0,
) -> None:
    cache = kv_layer(blocks, format, latent_dim + shared_dim)
    op = _Attention(rows_of(q), rows_of(shared_q), cache=cache, scale=scale, first_position=first_position)
    slices = f"LatentSlices<{element_type(format)}, {latent_dim}, {shared_dim}>"
    _attend(builder, op, _Pages(slices, latent_dim, latent_dim + shared_dim, _LATENT_BUFFER_BYTES), None, out)


def _attend(builder: Builder, op: _Attention, pages: _Pages, sinks: DeviceArray | None, out: DeviceArray) -> None:
    heads = out.shape[1] // pages.dim
    group = heads // op.cache.heads
    # A prompt's rows share their keys in large tiles. A few rows gain more from being spread over the card.
    is_prompt = builder.rows >= max(32, 8 * builder.chunks)
    most = (32 if is_prompt else 8) // (1 if pages.key_dim <= 256 else 2)
    head_tiles = ceil_div(group, most)
    tile_heads = ceil_div(group, head_tiles)
    queries = most if is_prompt else tile_heads
    multiples = ceil_div(builder.rows, queries // tile_heads)
    tiles = op.cache.heads * head_tiles, multiples + builder.chunks * (queries // tile_heads > 1)

    # If a prompt's tiles fill the card, each block merges all its spans itself.
    is_whole = is_prompt and 2 * tiles[0] * multiples >= _ENOUGH_BLOCKS
    capacity = 1 if is_whole else kept_partials(builder.rows, heads, pages.dim, _most_spans(builder, op.cache.window))
    data = builder.temporary(np.float32, builder.rows, heads, capacity, pages.dim + 2)
    op.partials = _Partials(data.address, builder.temporary(np.int32, builder.rows).address, heads, capacity, pages.dim)

    array_bytes = 4 * (queries * (ceil_div(pages.key_dim, 4) * 4 + SPAN_TOKENS) + 2 * SPAN_TOKENS)
    fitting = (MOST_SHARED_BYTES - _NOTES_BYTES - array_bytes) // pages.buffer_bytes
    buffers = min(fitting, 3 if is_prompt else _MOST_BUFFERS)
    kernel = Kernel("attention.cu", "attention", (pages.slices, tile_heads, queries, buffers))
    grid = *tiles, min(capacity, ceil_div(_ENOUGH_BLOCKS, tiles[0] * multiples))
    shared_bytes = array_bytes + buffers * pages.buffer_bytes
    builder.launch(kernel, grid, SPAN_TOKENS, builder.step, op, multiples, shared_bytes=shared_bytes)
    merge = _MergeSpans(op.partials, rows_of(sinks))
    add_stage(builder, Stage("MergeSpans", merge, out=out, reads=[sinks], group=pages.dim))


def _most_spans(builder: Builder, window: int) -> int:
    """That one tile of queries sees."""
    spans = ceil_div(builder.max_context, SPAN_TOKENS)
    return min(spans, ceil_div(window + builder.rows - 2, SPAN_TOKENS) + 1) if window else spans
