"""The embedding lookups."""

import ctypes
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from outrider.backends.cuda.arrays import DeviceArray
from outrider.backends.cuda.builder import Builder, ceil_div
from outrider.backends.cuda.kernel import Kernel
from outrider.backends.cuda.matrices import BLOCK_INPUTS, DeviceMatrix, grid_of
from outrider.backends.cuda.operands import Pool, pool_of, rows_of

_THREADS = 64


class _Table(ctypes.Structure):
    _fields_ = (("rows", Pool), ("grid", ctypes.c_void_p), ("inputs", ctypes.c_int32), ("is_rotated", ctypes.c_bool))


def embed(builder: Builder, table: DeviceMatrix, out: DeviceArray, replaceable: bool = False) -> None:
    _look_up(builder, "embed", table, 1, rows_of(out), int(replaceable))


def ngram_embed(
    builder: Builder,
    table: DeviceMatrix,
    earlier: DeviceArray,
    out: DeviceArray,
    end_token: int,
    multipliers: Sequence[int],
    sizes: Sequence[int],
    mapped: None = None,
) -> None:
    first_rows = builder.constant(np.array([0, *accumulate(sizes)], np.int32))
    arguments = (
        rows_of(earlier),
        rows_of(out),
        end_token,
        builder.constant(np.array(multipliers, np.uint64)),
        first_rows,
    )
    _look_up(builder, "ngram_embed", table, len(sizes), *arguments)


def _look_up(builder: Builder, function: str, table: DeviceMatrix, heads: int, *arguments: object) -> None:
    entries = grid_of(table.format)
    entries_at = None if entries is None else builder.constant(entries).address
    operand = _Table(pool_of(table.rows), entries_at, table.in_features, table.is_rotated)
    grid = builder.rows, ceil_div(table.in_features, BLOCK_INPUTS * _THREADS), heads
    builder.launch(Kernel("embed.cu", function, (table.type_name,)), grid, _THREADS, builder.step, operand, *arguments)
