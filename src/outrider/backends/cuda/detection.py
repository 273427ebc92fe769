"""Whether this machine has a GPU that the backend could use. It needs none of the extra's packages."""

import contextlib
import ctypes
from functools import cache
from typing import NamedTuple

from outrider.backends.cuda.isolated import run_isolated

LEAST_ARCHITECTURE = 80  # for int8 mma.m16n8k32 and cp.async
LEAST_DRIVER = 13000  # the CUDA version of the NVRTC that we depend on
_LIBRARIES = ("libcuda.so.1", "nvcuda.dll")
_MOST_SECONDS = 10  # a driver can hang


class Gpu(NamedTuple):
    """A card, as its driver describes it."""

    name: str
    major: int  # of its compute capability
    driver: int  # the CUDA version, times 1,000


def first_gpu() -> Gpu | None:
    """The driver is not started in this process."""
    for library in _LIBRARIES:
        with contextlib.suppress(OSError, RuntimeError):
            ctypes.CDLL(library)  # most machines have none, and so start no process
            return Gpu(**run_isolated("first_gpu.py", library, _MOST_SECONDS))
    return None


def why_unusable(gpu: Gpu) -> str | None:
    if 10 * gpu.major < LEAST_ARCHITECTURE:
        return f"it needs compute capability {LEAST_ARCHITECTURE / 10} or later"
    return f"it needs a driver for CUDA {LEAST_DRIVER // 1000} or later" if gpu.driver < LEAST_DRIVER else None


@cache
def usable_gpu() -> str | None:
    """The first GPU's name."""
    gpu = first_gpu()
    return gpu.name if gpu and not why_unusable(gpu) else None
