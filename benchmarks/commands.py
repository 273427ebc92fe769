"""Runs other programs."""

import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

from benchmarks.errors import BenchmarkError


def run(command: Sequence[object], *, cwd: Path | None = None, check: bool = True) -> subprocess.CompletedProcess[str]:
    """Captures the output. A failure's message ends with the program's last words."""
    words = [str(word) for word in command]
    try:
        done = subprocess.run(
            words, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise BenchmarkError(f"Cannot start {words[0]}: {error.strerror}.") from None
    if check and done.returncode:
        last_lines = "\n".join((done.stderr.strip() or done.stdout.strip()).splitlines()[-8:])
        raise BenchmarkError(f"`{shlex.join(words)}` ended with status {done.returncode}:\n{last_lines}")
    return done
