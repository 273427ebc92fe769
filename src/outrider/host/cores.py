"""The cores that this process may use."""

import platform
import sys

import psutil

from outrider.host import linux, macos, windows_cores
from outrider.host.topology import CoreKind, Processor


def describe_processor() -> Processor:
    """The processor, as far as the affinity mask lets this process use it."""
    if sys.platform == "linux":
        return linux.describe_processor()
    if sys.platform == "darwin":
        return macos.describe_processor()
    if sys.platform == "win32":
        return windows_cores.describe_processor()
    return Processor(platform.machine(), (CoreKind("", psutil.cpu_count(logical=False) or 1),))


def usable_cores() -> int:
    """The default count of threads: the physical cores that are not slow, within the cgroup's quota."""
    return max(1, min([describe_processor().num_fast_cores, *linux.core_limits()]))
