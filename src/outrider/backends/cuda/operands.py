"""What kernels take as arguments. Each structure has its twin in kernels/common.cuh."""

import ctypes

import numpy as np

from outrider.backends.cuda.arrays import DeviceArray


class Rows(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("stride", ctypes.c_int64), ("width", ctypes.c_int32))


class Pool(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("stride", ctypes.c_int64))


class Log(ctypes.Structure):
    _fields_ = (("pool", Pool), ("rows", ctypes.c_int32), ("row_floats", ctypes.c_int64))


class Step(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_void_p)
        for name in ("counts", "chunks", "tokens", "positions", "chunk_of_row", "image_rows", "blocks")
    )


def rows_of(array: DeviceArray | None) -> Rows:
    """Floats, [rows, width]. One row is a constant, which every row reads; None is an absent operand."""
    if array is None:
        return Rows()
    assert array.dtype == np.float32
    return Rows(array.address, 0 if len(array) == 1 else array.strides[0] // 4, array.shape[1])


def pool_of(entries: DeviceArray) -> Pool:
    """Bytes, [blocks or slots, bytes]."""
    return Pool(entries.address, entries.strides[0])


def log_of(entries: DeviceArray | None, row_floats: int) -> Log:
    if entries is None:
        return Log(Pool(), 0, row_floats)
    return Log(pool_of(entries), entries.shape[1] // (4 * row_floats), row_floats)
