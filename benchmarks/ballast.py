"""Takes memory away from the engines, and from the system's cache of files."""

import os
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from benchmarks import commands
from benchmarks.errors import BenchmarkError
from outrider import host


@contextmanager
def leaving(size_bytes: int) -> Iterator[None]:
    """While it lasts, another process holds all the available memory but this much."""
    if psutil.swap_memory().total:
        raise BenchmarkError("The ballast would be swapped out. Turn swap off for this run.")
    ballast_bytes = host.available_memory_bytes() - size_bytes
    if ballast_bytes <= 0:
        raise BenchmarkError("Less memory is available than the limit, even with no ballast.")
    command = [str(word) for word in commands.python_call("benchmarks.ballast:hold", ballast_bytes)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout
        process.stdout.readline()
        yield
        if process.poll() is not None:
            raise BenchmarkError("The system ended the ballast, so the limit did not hold.")


def hold(size_bytes: str) -> None:
    """The ballast's process. It ends when its input does."""
    memory = host.reserve(int(size_bytes))
    memory.fill(1)
    print(flush=True)
    os.read(0, 1)


def drop_from_memory(files: Iterable[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bring_into_memory(path: Path) -> None:
    buffer = bytearray(16 << 20)
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass
