"""The machine that a benchmark runs on."""

import platform
import re
import time
from pathlib import Path

from benchmarks import commands
from benchmarks.errors import BenchmarkError

_GLANCE_SECONDS = 0.05
_PATIENCE_SECONDS = 5


def cpu_name() -> str:
    if platform.system() == "Darwin":
        return commands.run(["sysctl", "-n", "machdep.cpu.brand_string"]).stdout.strip()
    info = Path("/proc/cpuinfo")
    match = re.search(r"^model name\s*: (.+)$", info.read_text(), re.MULTILINE) if info.exists() else None
    return match[1] if match else platform.machine()


def system_name() -> str:
    return f"{platform.system()} {platform.machine()}, Python {platform.python_version()}"


def wait_until_idle() -> None:
    """Loaded engines share this process, and their threads spin for a while after a step. None may in another's run."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        before = time.process_time()
        time.sleep(_GLANCE_SECONDS)
        if time.process_time() - before < _GLANCE_SECONDS / 20:
            return
    raise BenchmarkError("An idle engine's threads keep spinning. Unset OMP_WAIT_POLICY and GOMP_SPINCOUNT.")
