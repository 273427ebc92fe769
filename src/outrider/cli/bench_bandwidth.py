"""Measures how fast some threads can read main memory."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from outrider import host

_BUFFER_BYTES = 1 << 30  # far more than a processor's caches hold
_ROW_FLOATS = 1024
_GROUP_ROWS = 8  # too few for BLAS to start threads of its own

_Part = NDArray[np.float32]  # [groups, _GROUP_ROWS, _ROW_FLOATS]

# Processors differ in how many streams a core needs to be kept busy. numpy releases the GIL in all of these.
_READERS: tuple[Callable[[_Part], object], ...] = (
    lambda part: part.view(np.uint32).max(),
    lambda part: part @ np.ones(_ROW_FLOATS, np.float32),
)


class Bandwidth:
    """A gauge of memory bandwidth. It keeps a large buffer to read, until it is dropped."""

    def __init__(self, threads: int) -> None:
        size_bytes = min(_BUFFER_BYTES, host.available_memory_bytes() // 4)
        group_bytes = 4 * _GROUP_ROWS * _ROW_FLOATS
        groups = max(size_bytes // group_bytes // threads, 1)
        floats = host.reserve(threads * groups * group_bytes).view(np.float32)
        floats.fill(1)  # untouched pages would all be one page of zeros
        self._parts = floats.reshape(threads, groups, _GROUP_ROWS, _ROW_FLOATS)

    def measure(self) -> float:
        """Bytes per second, by the fastest way of reading."""
        seconds = []
        with ThreadPoolExecutor(len(self._parts)) as pool:
            for reader in 2 * _READERS:  # the first pass also starts the threads
                began = time.perf_counter()
                list(pool.map(reader, self._parts))
                seconds.append(time.perf_counter() - began)
        return self._parts.nbytes / min(seconds)
