"""What macOS needs beyond psutil: its kinds of cores, the memory that only caches files, and more open files."""

import ctypes
import platform
import sys
from contextlib import suppress

import psutil

from outrider.host.topology import CoreKind, Processor

# Activity Monitor counts all but these as used. psutil leaves out the files that were read lately, such as our weights.
_AVAILABLE_PAGES = ("vm.page_free_count", "vm.page_pageable_external_count", "vm.page_purgeable_count")
_OPEN_MAX = 10240


def describe_processor() -> Processor:
    name = _text("machdep.cpu.brand_string") or platform.machine()
    if _number("sysctl.proc_translated"):
        name += " (under Rosetta)"
    levels = [f"hw.perflevel{level}" for level in range(_number("hw.nperflevels"))]
    if len(levels) < 2:
        return Processor(name, (CoreKind("", psutil.cpu_count(logical=False) or 1),))
    # A level's place says little: an M5 Pro has super and performance cores, and no efficiency cores.
    kinds: list[CoreKind] = []
    for level in levels:
        kind = _text(f"{level}.name").lower() or ("efficiency" if kinds else "performance")
        kinds.append(CoreKind(kind, _number(f"{level}.physicalcpu"), is_slow=kind == "efficiency"))
    return Processor(name, tuple(kinds))


def available_memory_bytes() -> int:
    """What can be taken without compressing or swapping other programs' memory."""
    # Under Rosetta, this process's pages are smaller than those that the kernel counts.
    return sum(map(_number, _AVAILABLE_PAGES)) * _number("vm.pagesize") or psutil.virtual_memory().available


def allow_many_files() -> None:
    """macOS starts a process with room for 256, fewer than some checkpoints' shards or a busy server's clients."""
    if sys.platform == "darwin":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_MAX)), hard))


def _number(name: str) -> int:
    return int.from_bytes(_sysctl(name), "little")


def _text(name: str) -> str:
    return _sysctl(name).rstrip(b"\0").decode(errors="replace").strip()


def _sysctl(name: str) -> bytes:
    """Empty if the name is unknown, or a sandbox hides it."""
    value = ctypes.create_string_buffer(256)
    size = ctypes.c_size_t(len(value))
    failed = _libc().sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]


def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
