"""What this process may use of the machine. Where Linux's files are absent, it falls back on POSIX's figures."""

import contextlib
import math
import mmap
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from outrider.errors import OptionError
from outrider.sizes import format_size

_ROOT = Path("/")
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if os.uname().sysname == "Linux" else 0)


def usable_cores(root: Path = _ROOT) -> int:
    """The physical cores that the affinity mask and the cgroup's quota allow."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = len({_read(root / topology.format(cpu)) or cpu for cpu in cpus})
    for group in _cgroups(root, "cpu"):
        version_1 = [_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")]
        quota, period = _read(group / "cpu.max").split() or version_1
        if quota.isdigit() and period.isdigit():
            cores = min(cores, max(1, math.floor(int(quota) / int(period))))
    return cores


def total_memory_bytes(root: Path = _ROOT) -> int:
    physical = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    return min([physical, *(limit for limit, _ in _memory_limits(root))])


def available_memory_bytes(root: Path = _ROOT) -> int:
    free = 1024 * _table(root / "proc/meminfo").get("MemAvailable:", total_memory_bytes(root) // 2048)
    return max(0, min([free, *(limit - used for limit, used in _memory_limits(root))]))


def reserve(size_bytes: int) -> NDArray[np.uint8]:
    """Zeroed memory that takes no room until it is touched, and goes back to the system with its last view."""
    if not size_bytes:
        return np.empty(0, np.uint8)
    try:
        pages = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
    except (OSError, OverflowError) as error:
        raise OptionError(f"The system refused {format_size(size_bytes)} ({error}). Set a smaller memory.") from None
    with contextlib.suppress(AttributeError, OSError):  # huge pages only make it faster
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8, size_bytes)


def _memory_limits(root: Path) -> Iterator[tuple[int, int]]:
    """Each cgroup's limit and use. Cached files do not count, as the kernel drops them when it must."""
    for group in _cgroups(root, "memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        used = _read(group / "memory.current") or _read(group / "memory.usage_in_bytes")
        if limit.isdigit() and used.isdigit():
            stats = _table(group / "memory.stat")
            cached = sum(stats.get(f"total_{key}", stats.get(key, 0)) for key in ("active_file", "inactive_file"))
            yield int(limit), int(used) - cached


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of its ancestors."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for mount in {controllers, controllers and controller}:  # version 1 may have either name
                yield from (root / "sys/fs/cgroup" / mount / folder for folder in (group, *group.parents))


def _table(path: Path) -> dict[str, int]:
    rows = (line.split() for line in _read(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""
