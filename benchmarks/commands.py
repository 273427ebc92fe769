"""Runs other programs."""

import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.errors import BenchmarkError

ROOT = Path(__file__).parents[1]

# A child's peak starts from its parent's size, so a small process stands between.
_PRINT_PEAK = """
import os, sys
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print("", usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
sys.exit(os.waitstatus_to_exitcode(status))
"""


def run(command: Sequence[object], *, cwd: Path | None = None, check: bool = True) -> subprocess.CompletedProcess[str]:
    """Captures the output. By default it runs in an empty folder, as some builds leave a log where they run."""
    words = [str(word) for word in command]
    try:
        with tempfile.TemporaryDirectory() as scratch:
            done = subprocess.run(
                words, cwd=cwd or scratch, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
            )
    except OSError as error:
        raise BenchmarkError(f"Cannot start {words[0]}: {error.strerror}.") from None
    if check and done.returncode:
        raise failure(words, f"ended with status {done.returncode}", done.stderr.strip() or done.stdout)
    return done


def without_network(command: Sequence[object]) -> list[object]:
    """The command, in a network namespace that has only loopback."""
    if not (unshare := shutil.which("unshare")):
        raise BenchmarkError("Keeping a program off the network needs Linux, and unshare from util-linux.")
    return [unshare, "--map-root-user", "--net", *command]


def failure(words: Sequence[str], what: str, output: str) -> BenchmarkError:
    """Its message ends with the program's last words."""
    last_lines = "\n".join(output.strip().splitlines()[-8:])
    return BenchmarkError(f"`{shlex.join(words)}` {what}:\n{last_lines}")


def peak_resident_bytes(command: Sequence[object]) -> int:
    """Mapped files count, as far as they were read. The command starts with a program's path."""
    words = [str(word) for word in command]
    done = run([sys.executable, "-S", "-c", _PRINT_PEAK, *words], check=False)
    if done.returncode:
        raise failure(words, f"ended with status {done.returncode}", done.stderr)
    return int(done.stdout.split()[-1])


def python_call(function: str, *arguments: object) -> list[object]:
    """A command that calls `package.module:function` with the arguments, as strings."""
    module, name = function.split(":")
    code = f"import sys; sys.path.append({str(ROOT)!r}); from {module} import {name}; {name}(*sys.argv[1:])"
    return [sys.executable, "-c", code, *arguments]
