"""The process that checks one kernel set or GPU. It prints a JSON line before the checks, and one after each.

Its arguments are a scratch folder and, for a GPU, the device. OUTRIDER_ISA names the kernel set.
"""

import json
import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from outrider.backends.cuda.devices import open_driver
from outrider.doctor.checks import cpu_checks, gpu_checks
from outrider.doctor.promise import Mismatch
from outrider.errors import OptionError, OutriderError
from outrider.sizes import format_size


def run_checks(folder: Path, device: str | None = None) -> Iterator[dict[str, Any]]:
    about = ""
    if device:
        try:
            driver = open_driver(device)
        except OptionError as error:
            yield {"unavailable": str(error)}
            return
        memory = f"{format_size(driver.free_bytes())} of {format_size(driver.total_bytes())} free"
        about = ", ".join(filter(None, [driver.name, memory, driver.version]))
    checks = gpu_checks(folder, device) if device else cpu_checks(folder)
    yield {"checks": list(checks), "about": about}
    for name, check in checks.items():
        problem = None
        try:
            check()
        except (Mismatch, OutriderError) as error:
            problem = str(error)
        except Exception as error:  # wrong bits can surface as anything
            problem = f"{type(error).__name__}: {error}"
        yield {"check": name, "problem": problem}


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # the last line before a crash is reported as its cause
    for message in run_checks(Path(sys.argv[1]), *sys.argv[2:]):
        print("\n" + json.dumps(message), flush=True)  # a library may have begun a line
