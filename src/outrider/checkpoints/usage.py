"""What files take on disk, and whether they have changed."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import xxhash


def files_in(folder: Path) -> list[Path]:
    return [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]


def disk_bytes(files: Iterable[Path]) -> int:
    """A file that several links lead to counts once."""
    sizes = {}
    for file in files:
        with suppress(OSError):
            status = file.stat()
            sizes[status.st_dev, status.st_ino] = status.st_size
    return sum(sizes.values())


def files_digest(files: Iterable[Path]) -> str:
    """32 hex digits, which change when a file changes, comes or goes. No file is read."""
    digest = xxhash.xxh3_128()
    for file in files:
        with suppress(OSError):
            digest.update(origin_of(file.stat()).encode())
    return digest.hexdigest()


def origin_of(status: os.stat_result) -> str:
    """12 hex digits that stand for a file as it is now, in the names of what is made from it."""
    return xxhash.xxh3_64_hexdigest(repr((status.st_ino, status.st_size, status.st_mtime_ns)).encode())[:12]
