"""The count of cores that this process may use."""

import os
import sys

import psutil

from outrider.host import linux


def usable_cores() -> int:
    """The physical cores that the affinity mask and the cgroup's quota allow."""
    if sys.platform == "linux":
        return min([linux.count_cores(os.sched_getaffinity(0)), *linux.core_limits()])
    return psutil.cpu_count(logical=False) or 1
