"""A processor's kinds of cores and NUMA nodes, and how many threads suit them. It asks the system nothing."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

# A phase ends with its last task, so a core with under half the best speed can delay it by more than it helps.
_SLOW_BELOW, _EFFICIENT_BELOW = 0.5, 0.8
# Intel's low-power cores lie outside the L3. Where there are two, they are far slower than its efficiency cores.
# Where there are four, from Lunar Lake on, they are not.
_SLOW_ISLAND_CORES = 2


@dataclass(frozen=True)
class CoreKind:
    """Physical cores that are alike."""

    name: str  # empty if the processor has no other kind
    count: int
    is_slow: bool = False  # by default, these get no threads


@dataclass(frozen=True)
class Processor:
    """The cores that this process may use, the fastest first, and the count of NUMA nodes that they lie on."""

    name: str
    cores: tuple[CoreKind, ...]
    num_nodes: int = 1

    @property
    def num_fast_cores(self) -> int:
        return sum(kind.count for kind in self.cores if not kind.is_slow)

    @property
    def summary(self) -> str:
        """Such as "6 performance + 8 efficiency cores", or "64 cores on 2 NUMA nodes"."""
        kinds = " + ".join(f"{kind.count} {kind.name}".strip() for kind in self.cores)
        noun = "core" if sum(kind.count for kind in self.cores) == 1 else "cores"
        return f"{kinds} {noun}" + (f" on {self.num_nodes} NUMA nodes" if self.num_nodes > 1 else "")


@dataclass(frozen=True)
class Core:
    """What Linux or Windows says of a physical core."""

    is_efficient: bool
    has_l3: bool
    capacity: int = 1  # its speed, in any unit


def sort_into_kinds(cores: Sequence[Core]) -> tuple[CoreKind, ...]:
    best = max(core.capacity for core in cores)
    island = sum(not core.has_l3 for core in cores) if any(core.has_l3 for core in cores) else 0
    weak = sum(core.capacity for core in cores if core.capacity < best * _SLOW_BELOW)
    are_weak_needed = 2 * weak > sum(core.capacity for core in cores)  # together they outrun the rest

    def kind_of(core: Core) -> tuple[int, bool]:
        if core.capacity < best * _SLOW_BELOW:
            return 2, not are_weak_needed
        if island and not core.has_l3:
            return 2, island <= _SLOW_ISLAND_CORES and not are_weak_needed
        return int(core.is_efficient or core.capacity < best * _EFFICIENT_BELOW), False

    counts = sorted(Counter(map(kind_of, cores)).items())
    if len(counts) == 1 or all(is_slow for (_, is_slow), _ in counts):
        return (CoreKind("", len(cores)),)
    names = ("performance", "efficiency", "low-power")
    return tuple(CoreKind(names[rank], count, is_slow) for (rank, is_slow), count in counts)


def deal_threads(threads: int, cores_per_node: Sequence[int]) -> list[int]:
    """Each thread's node, as an index. Nodes get threads as they have cores, and neighbours share a node.

    It is empty if one node could hold them all: other processes may be running, so the system knows better.
    """
    if len(cores_per_node) < 2 or threads <= max(cores_per_node):
        return []
    node_of_core = [node for node, cores in enumerate(cores_per_node) for _ in range(cores)]
    return [node_of_core[thread * len(node_of_core) // threads] for thread in range(threads)]
