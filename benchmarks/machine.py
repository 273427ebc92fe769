"""The machine that a benchmark runs on."""

import platform
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.errors import BenchmarkError
from outrider import host

_GLANCE_SECONDS = 0.05
_PATIENCE_SECONDS = 5
# It ends with its parent, however that ends.
_SPIN = """
import os
parent = os.getppid()
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
print(flush=True)
while os.getppid() == parent:
    sum(range(1_000_000))
"""


def cpu_name() -> str:
    return host.describe_processor().name


def system_name() -> str:
    return f"{platform.system()} {platform.machine()}, Python {platform.python_version()}"


@contextmanager
def busy_core() -> Iterator["subprocess.Popen[bytes]"]:
    """Another process spins during the block. On Linux it stays on the last core."""
    with subprocess.Popen([sys.executable, "-S", "-c", _SPIN], stdout=subprocess.PIPE) as spinner:
        try:
            assert spinner.stdout
            spinner.stdout.readline()
            yield spinner
            if spinner.poll() is not None:
                raise BenchmarkError("The process that should keep a core busy has ended.")
        finally:
            spinner.kill()


def wait_until_idle() -> None:
    """Loaded engines share this process, and their threads spin for a while after a step. None may in another's run."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        before = time.process_time()
        time.sleep(_GLANCE_SECONDS)
        if time.process_time() - before < _GLANCE_SECONDS / 20:
            return
    raise BenchmarkError("An idle engine's threads keep spinning. Unset OMP_WAIT_POLICY and GOMP_SPINCOUNT.")
