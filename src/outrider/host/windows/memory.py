"""Memory on Windows, which never overcommits: all that a process may write counts against RAM plus the paging file."""

import ctypes
import mmap
import sys
from collections.abc import Iterator
from ctypes.wintypes import DWORD, LPVOID
from types import SimpleNamespace

import numpy as np
from numpy.typing import NDArray

assert sys.platform == "win32"

from outrider.host.windows.api import declare, kernel32

_read_status = declare(kernel32.GlobalMemoryStatusEx, LPVOID)


class _Status(ctypes.Structure):  # MEMORYSTATUSEX
    _fields_ = (
        *((name, DWORD) for name in ("size", "load")),
        *((name, ctypes.c_uint64) for name in ("physical", "free_physical", "commit", "free_commit")),
        ("virtual", ctypes.c_uint64 * 3),
    )


def memory_limits() -> Iterator[tuple[int, int]]:
    """The commit limit and its use, if there is no paging file or a job has set a limit. Otherwise the limit grows."""
    _read_status(ctypes.byref(status := _Status(ctypes.sizeof(_Status))))
    if status.commit <= status.physical:
        yield status.commit, status.commit - status.free_commit


def map_file(descriptor: int, size_bytes: int) -> NDArray[np.uint8]:
    """Read-only pages, as all of a copy-on-write mapping would count. The array is writable only in name."""
    pages = np.frombuffer(mmap.mmap(descriptor, size_bytes, access=mmap.ACCESS_READ), np.uint8)
    interface = pages.__array_interface__ | {"data": (pages.__array_interface__["data"][0], False)}
    return np.asarray(SimpleNamespace(pages=pages, __array_interface__=interface))
