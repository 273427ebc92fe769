"""Memory: how much this process may use, and how it takes pages from the system."""

import contextlib
import ctypes
import mmap
import sys

import numpy as np
import psutil
from numpy.typing import NDArray

from outrider.errors import OptionError
from outrider.host import macos, numa
from outrider.sizes import format_size

if sys.platform == "win32":
    from outrider.host.windows import memory as windows
    from outrider.host.windows.memory import memory_limits
else:
    from outrider.host.linux import memory_limits

_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)  # named from Python 3.13 on
_M_ARENA_MAX = -8


def total_memory_bytes() -> int:
    """The machine's memory, or the container's limit if that is less."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in memory_limits())])


def available_memory_bytes() -> int:
    """What can be taken now, without swapping or passing a container's limit."""
    available = macos.available_memory_bytes() if sys.platform == "darwin" else psutil.virtual_memory().available
    return max(0, min([available, *(limit - used for limit, used in memory_limits())]))


def use_one_heap() -> None:
    """Has new threads share glibc's main heap, which is the only one that `return_freed_memory` can empty."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def return_freed_memory() -> None:
    """Gives the system what the C library holds of freed memory. Only glibc keeps much, and has this call."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def reserve(size_bytes: int) -> NDArray[np.uint8]:
    """Zeroed memory that takes no room until it is touched, and goes back to the system with its last view."""
    if not size_bytes:
        return np.empty(0, np.uint8)
    try:
        if sys.platform == "win32":
            pages = mmap.mmap(-1, size_bytes)
        else:
            pages = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
    except (OSError, OverflowError) as error:
        raise OptionError(f"The system refused {format_size(size_bytes)} ({error}). Set a smaller memory.") from None
    return _view(pages)


def map_file(descriptor: int, size_bytes: int, *, in_huge_pages: bool = True) -> NDArray[np.uint8]:
    """A file's first bytes, as memory that outlives the descriptor. Processes share its pages.

    Nothing may write to it, though the array is writable, as the binding needs. The file may be larger than the
    machine's memory.
    """
    if sys.platform == "win32":
        return windows.map_file(descriptor, size_bytes)
    pages = mmap.mmap(descriptor, size_bytes, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
    return _view(pages) if in_huge_pages else np.frombuffer(pages, np.uint8)


def _view(pages: mmap.mmap) -> NDArray[np.uint8]:
    memory = np.frombuffer(pages, np.uint8)
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError, OSError):  # huge pages only make it faster
            pages.madvise(mmap.MADV_HUGEPAGE)
        numa.spread_memory(memory)
    return memory
