"""What Linux's own files tell and psutil does not: a container's limits, and which threads share a core.

On other systems the files are absent, so there are no limits.
"""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

_ROOT = Path("/")


def count_cores(cpus: Iterable[int]) -> int:
    """The physical cores on which these logical ones lie."""
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return len({_read(_ROOT / topology.format(cpu)) or cpu for cpu in cpus})


def core_limits() -> Iterator[int]:
    """Each cgroup's quota of time, in whole cores."""
    for group in _cgroups("cpu"):
        version_1 = [_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")]
        quota, period = _read(group / "cpu.max").split() or version_1
        if quota.isdigit() and period.isdigit():
            yield max(1, int(quota) // int(period))


def memory_limits() -> Iterator[tuple[int, int]]:
    """Each cgroup's limit and use, in bytes. Cached files do not count, as the kernel drops them when it must."""
    for group in _cgroups("memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        used = _read(group / "memory.current") or _read(group / "memory.usage_in_bytes")
        if limit.isdigit() and used.isdigit():
            stats = _table(group / "memory.stat")
            cached = sum(stats.get(f"total_{key}", stats.get(key, 0)) for key in ("active_file", "inactive_file"))
            yield int(limit), int(used) - cached


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of its ancestors."""
    for line in _read(_ROOT / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for mount in {controllers, controllers and controller}:  # version 1 may have either name
                yield from (_ROOT / "sys/fs/cgroup" / mount / folder for folder in (group, *group.parents))


def _table(path: Path) -> dict[str, int]:
    rows = (line.split() for line in _read(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""
