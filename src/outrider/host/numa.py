"""Spreads memory and threads over Linux's NUMA nodes. On one node, and on other systems, it does nothing.

Any thread may read any weight, so pages are dealt to the nodes in turn, and every memory controller serves. Left
alone, they would all lie where the loading thread ran. Only speed is at stake, so a refusal is ignored: most
containers forbid these calls.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from outrider.host import linux
from outrider.host.topology import deal_threads

# Only libnuma wraps these system calls, and it is seldom installed.
_CALLS = {
    "x86_64": {"mbind": 237, "set_mempolicy": 238, "get_mempolicy": 239},
    "aarch64": {"mbind": 235, "get_mempolicy": 236, "set_mempolicy": 237},
}
_DEFAULT, _INTERLEAVE = 0, 3
_MASK_BITS = 1024  # Linux has no more nodes


def spread_threads(threads: int) -> list[list[int]]:
    """The logical processors for each thread of a pool, which are a node's. Empty if the threads are best left free."""
    nodes = linux.several_nodes()
    dealt = deal_threads(threads, [len(linux.one_per_core(node.cpus)) for node in nodes])
    return [sorted(nodes[index].cpus) for index in dealt]


def spread_memory(memory: NDArray[np.uint8]) -> None:
    """Has a new mapping's pages interleaved as they are touched. Those of a file just stay where they are."""
    if mask := _nodes_to_interleave():
        _call("mbind", memory.ctypes.data, memory.nbytes, _INTERLEAVE, ctypes.addressof(mask), _MASK_BITS + 1, 0)


@contextmanager
def spreading_files() -> Iterator[None]:
    """Interleaves the pages that this thread, or one that it starts, brings into the file cache.

    The cache follows the policy of the thread that reads or writes, not that of a mapping.
    """
    mask = _nodes_to_interleave()
    is_set = mask and _call("set_mempolicy", _INTERLEAVE, ctypes.addressof(mask), _MASK_BITS + 1)
    try:
        yield
    finally:
        if is_set:
            _call("set_mempolicy", _DEFAULT, 0, 0)


def _nodes_to_interleave() -> ctypes.Array[ctypes.c_char] | None:
    """A mask of them. None if there is only one, or if the thread has a policy, such as one from numactl."""
    nodes, policy = linux.several_nodes(), ctypes.c_int()
    if not nodes or not _call("get_mempolicy", ctypes.addressof(policy), 0, 0, 0, 0) or policy.value != _DEFAULT:
        return None
    return ctypes.create_string_buffer(sum(1 << node.number for node in nodes).to_bytes(_MASK_BITS // 8, "little"))


def _call(name: str, *arguments: int) -> bool:
    """Whether it succeeded."""
    number = _CALLS.get(platform.machine(), {}).get(name)
    return number is not None and ctypes.CDLL(None).syscall(*map(ctypes.c_long, (number, *arguments))) == 0
