"""What Linux's own files tell and psutil does not: a container's limits, the kinds of cores, and NUMA nodes.

On other systems the files are absent, so there are no limits.
"""

import os
import platform
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from outrider.host.topology import Core, Processor, sort_into_kinds

_ROOT = Path("/")
_CPU = "sys/devices/system/cpu/cpu{}"
_FULL_CAPACITY = 1024


@dataclass(frozen=True)
class Node:
    """A NUMA node, with those of its logical processors that this process may use."""

    number: int
    cpus: frozenset[int]


def describe_processor() -> Processor:
    efficient = _read_list(_ROOT / "sys/devices/cpu_atom/cpus")  # Intel's. On Arm, the capacities differ
    cores = []
    for cpu in one_per_core(allowed_cpus()):
        folder = _ROOT / _CPU.format(cpu)
        capacity, has_l3 = _read(folder / "cpu_capacity"), _read(folder / "cache/index3/level") == "3"
        cores.append(Core(cpu in efficient, has_l3, int(capacity) if capacity.isdigit() else _FULL_CAPACITY))
    return Processor(_processor_name(), sort_into_kinds(cores), max(1, len(several_nodes())))


def allowed_cpus() -> set[int]:
    if sys.platform == "linux":
        return os.sched_getaffinity(0)
    return set()


def one_per_core(cpus: Iterable[int]) -> list[int]:
    """One of these logical processors for each physical core that they lie on."""
    siblings = _CPU + "/topology/thread_siblings_list"
    return list({_read(_ROOT / siblings.format(cpu)) or cpu: cpu for cpu in sorted(cpus)}.values())


def several_nodes() -> list[Node]:
    """The NUMA nodes on which this process may run, or none if that is only one.

    A GPU's memory or a CXL card's is a node too, but has no processors.
    """
    folder = _ROOT / "sys/devices/system/node"
    numbers = _read_list(folder / "online")
    if len(numbers) < 2:
        return []
    allowed = allowed_cpus()
    nodes = [Node(number, _read_list(folder / f"node{number}/cpulist") & allowed) for number in sorted(numbers)]
    used = [node for node in nodes if node.cpus]
    return used if len(used) > 1 else []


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


def _processor_name() -> str:
    """Arm's kernels name no processor, so there it is the computer's name."""
    with suppress(OSError), (_ROOT / "proc/cpuinfo").open(encoding="utf-8", errors="replace") as lines:
        for key, _, value in (line.partition(":") for line in lines):
            if key.strip() == "model name":
                return value.strip()
    board = _read(_ROOT / "proc/device-tree/model").rstrip("\0") or _read(_ROOT / "sys/class/dmi/id/product_name")
    return board or platform.machine()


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


def _read_list(path: Path) -> frozenset[int]:
    """The numbers in a list such as 0-3,8."""
    runs = re.findall(r"(\d+)(?:-(\d+))?", _read(path))
    return frozenset(number for first, last in runs for number in range(int(first), int(last or first) + 1))


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""
