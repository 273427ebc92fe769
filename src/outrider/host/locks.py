"""Locks between processes. The system releases those of a process that dies.

Each is `flock` on the file or folder itself, where there is such a call. How they lock must not change: every release
has to exclude every other.
"""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import filelock

from outrider.host.files import open_private

if sys.platform == "win32":
    from outrider.host.windows import locks as windows

_POLL_SECONDS = 0.005


def lock_file(path: Path, wait_seconds: float) -> AbstractContextManager[int]:
    """A lock on a file, which is made if it is absent. It gives the file's descriptor, or raises TimeoutError."""
    return _locked(open_private(path, follow_link=False), wait_seconds)


def lock_folder(path: Path) -> AbstractContextManager[object]:
    """A lock on a folder, which leaves no file in it. It raises TimeoutError at once if another process has it."""
    if sys.platform == "win32":
        return windows.lock_folder(path)
    return _locked(os.open(path, os.O_RDONLY), 0)


@contextmanager
def _locked(descriptor: int, wait_seconds: float) -> Iterator[int]:
    try:
        deadline = time.monotonic() + wait_seconds
        while not _try_lock(descriptor):
            if time.monotonic() >= deadline:
                raise TimeoutError("another process keeps it locked")
            time.sleep(_POLL_SECONDS)
        try:
            yield descriptor
        finally:
            _unlock(descriptor)  # a forked child may have the descriptor too
    finally:
        os.close(descriptor)


def _try_lock(descriptor: int) -> bool:
    if sys.platform == "win32":  # filelock's lock is on the first byte, which no one else could then read
        return windows.try_lock(descriptor)
    return filelock.lock_descriptor(descriptor, blocking=False)


def _unlock(descriptor: int) -> None:
    if sys.platform == "win32":
        windows.unlock(descriptor)
    else:
        filelock.unlock_descriptor(descriptor)
