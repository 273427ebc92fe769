"""The calls on files that not every system has. A failure is an OSError."""

import contextlib
import os
import select
import stat
from io import FileIO
from pathlib import Path


def open_private(path: Path, *, follow_link: bool = True) -> int:
    """A descriptor for reading and writing. A file that is absent is made, for its owner's use alone."""
    return os.open(path, os.O_RDWR | os.O_CREAT | (0 if follow_link else os.O_NOFOLLOW), 0o600)


def is_private(descriptor: int) -> bool:
    """Whether the file is this user's, and no other user can write to it."""
    status = os.fstat(descriptor)
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def is_same_file(descriptor: int, path: Path) -> bool:
    """Whether the path still leads to the open file."""
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def read_at(descriptor: int, size_bytes: int, offset: int) -> bytes:
    """Up to `size_bytes` from an offset. Threads may share the descriptor, here and in the next two."""
    return os.pread(descriptor, size_bytes, offset)


def read_into(descriptor: int, target: memoryview, offset: int) -> int:
    """Fills a view of bytes from an offset. Returns their count, which is short only if the file ends."""
    done = 0
    while done < len(target) and (count := os.preadv(descriptor, [target[done:]], offset + done)):
        done += count
    return done


def write_at(descriptor: int, data: bytes | memoryview, offset: int) -> None:
    """Writes all of `data` at an offset."""
    done = 0
    while done < len(data):
        done += os.pwrite(descriptor, data[done:], offset + done)


def touch(descriptor: int) -> None:
    """Sets the file's time of modification to now."""
    os.utime(descriptor)


def read_ahead(path: str) -> None:
    """Hints that the file will soon be read. It neither waits nor fails."""
    with contextlib.suppress(OSError, AttributeError), FileIO(path) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)


def has_input(file: FileIO, wait_seconds: float) -> bool:
    """Whether a read would return at once, as it might not from a pipe or a terminal."""
    return bool(select.select([file], [], [], wait_seconds)[0])
