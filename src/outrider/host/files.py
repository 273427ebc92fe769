"""The calls on files that not every system has. A failure is an OSError."""

import contextlib
import os
import stat
import sys
import time
from io import FileIO
from pathlib import Path

if sys.platform == "win32":
    from outrider.host.windows import files as windows
    from outrider.host.windows import security

_ERROR_DENIED, _ERROR_SHARING = 5, 32  # Windows gives either for a file that is open
_MOST_BYTES = 1 << 30  # in one call. macOS refuses 2 GiB, where Linux would do a part
_PATIENCE_SECONDS, _POLL_SECONDS = 2, 0.02


def open_private(path: Path, *, follow_link: bool = True, is_new: bool = False) -> int:
    """A descriptor for reading and writing bytes. A file that is absent is made, for its owner's use alone.

    With `is_new`, it must be absent. The descriptor does not keep the file from being renamed or deleted.
    """
    if sys.platform == "win32":
        return windows.open_private(path, follow_link=follow_link, is_new=is_new)
    flags = os.O_RDWR | os.O_CREAT | (os.O_EXCL if is_new else 0) | (0 if follow_link else os.O_NOFOLLOW)
    return os.open(path, flags, 0o600)


def is_private(descriptor: int) -> bool:
    """Whether the file is this user's, and no other user can write to it."""
    if sys.platform == "win32":
        return security.is_private(descriptor)
    status = os.fstat(descriptor)
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def is_same_file(descriptor: int, path: Path) -> bool:
    """Whether the path still leads to the open file."""
    try:
        opened, named = os.fstat(descriptor), path.stat()
    except FileNotFoundError:
        return False
    return opened.st_ino == named.st_ino and opened.st_dev in (named.st_dev, 0)  # wine forgets a renamed file's drive


def changed_at(descriptor: int) -> int:
    """When the file last changed, in the system's own unit. Unlike the time of modification, no copy can keep it."""
    if sys.platform == "win32":
        return windows.changed_at(descriptor)
    return os.fstat(descriptor).st_ctime_ns


def read_at(descriptor: int, size_bytes: int, offset: int) -> bytes:
    """Up to `size_bytes` from an offset.

    Here and in the next two, threads may share the descriptor, and its position may move.
    """
    if sys.platform == "win32":
        target = memoryview(bytearray(size_bytes))
        return bytes(target[: read_into(descriptor, target, offset)])
    return os.pread(descriptor, size_bytes, offset)


def read_into(descriptor: int, target: memoryview, offset: int) -> int:
    """Fills a view of bytes from an offset. Returns their count, which is short only if the file ends."""
    done = 0
    while done < len(target) and (count := _read_some(descriptor, target[done:], offset + done)):
        done += count
    return done


def write_at(descriptor: int, data: bytes | memoryview, offset: int) -> None:
    """Writes all of `data` at an offset."""
    done = 0
    while done < len(data):
        done += _write_some(descriptor, memoryview(data)[done:], offset + done)


def set_size(descriptor: int, size_bytes: int) -> None:
    """Cuts a file short, or lengthens it with a hole."""
    if sys.platform == "win32":
        windows.set_size(descriptor, size_bytes)
    else:
        os.ftruncate(descriptor, size_bytes)


def is_in_use(error: OSError) -> bool:
    """Whether a file could not be deleted or replaced as a program has it open. Only Windows minds that."""
    return getattr(error, "winerror", None) in (_ERROR_DENIED, _ERROR_SHARING)


def replace_file(source: Path, target: Path) -> None:
    """Renames a file over any other. It waits a while if either is in use, as a virus scanner opens each new file."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            source.replace(target)
            return
        except OSError as error:
            if not is_in_use(error) or time.monotonic() > deadline:
                raise
        time.sleep(_POLL_SECONDS)


def delete_unless_in_use(path: Path) -> bool:
    """Whether the file is gone."""
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        if is_in_use(error):
            return False
        raise
    return True


def with_room(folder: Path, name_chars: int) -> Path:
    """The folder, so written that names of this length can be joined to it. Windows' plain paths end at 260."""
    if sys.platform == "win32":
        return windows.with_room(folder, name_chars)
    return folder


def read_ahead(path: Path) -> None:
    """Hints that the file will soon be read. It neither waits nor fails."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError), FileIO(path) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)


def _read_some(descriptor: int, target: memoryview, offset: int) -> int:
    if sys.platform == "win32":
        return windows.read_some(descriptor, target, offset)
    return os.preadv(descriptor, [target[:_MOST_BYTES]], offset)


def _write_some(descriptor: int, data: memoryview, offset: int) -> int:
    if sys.platform == "win32":
        return windows.write_some(descriptor, data, offset)
    return os.pwrite(descriptor, data[:_MOST_BYTES], offset)
