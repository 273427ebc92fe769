"""`outrider cache`."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from outrider.cache.folder import MEMORY_PREFIX, Folder
from outrider.cli import output
from outrider.errors import OptionError
from outrider.options import EngineOptions
from outrider.sizes import format_size

CacheFolder = Annotated[str, typer.Argument(metavar="FOLDER", help="A folder that was given as --cache-dir.")]


class _Usage(NamedTuple):
    """What one model's folder holds."""

    name: str
    size_bytes: int
    num_blocks: int
    num_resume_points: int
    used_at: int  # in seconds since the epoch


def info(
    path: CacheFolder, as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False
) -> None:
    """Show what a disk cache holds. Each model, set of formats and drafter has a folder in it."""
    with _opened(path) as cache:
        usages = [_usage(cache, model_folder) for model_folder in cache.model_folders()]
    total = sum(usage.size_bytes for usage in usages)
    if as_json:
        keys = "name", "bytes", "blocks", "points", "used_at"
        output.write_json({"total_bytes": total, "shelves": [dict(zip(keys, each, strict=True)) for each in usages]})
        return
    rows = [
        (
            usage.name,
            format_size(usage.size_bytes),
            f"{usage.num_blocks:,}",
            f"{usage.num_resume_points:,}",
            time.strftime("%Y-%m-%d %H:%M", time.localtime(usage.used_at)),
        )
        for usage in usages
    ]
    rows.append(("total", format_size(total), "", "", ""))
    output.write_table(("model's folder", "size", "blocks", "resume points", "last used"), rows, numeric=(1, 2, 3))


def prune(
    path: CacheFolder,
    limit: Annotated[
        str | None, typer.Option("--cache-disk-limit", metavar="SIZE", help="The size to cut it to. Default: 20GiB.")
    ] = None,
) -> None:
    """Delete the least recently used state, down to a size."""
    _cut(path, EngineOptions(cache_dir=path, cache_disk_limit=limit).disk_limit_bytes)  # type: ignore[arg-type]


def clear(path: CacheFolder) -> None:
    """Delete all cached state, and what the memory drafter has saved. Other files in the folder stay."""
    _cut(path, 0)


def _usage(cache: Folder, model_folder: Path) -> _Usage:
    files = cache.files(model_folder)
    num_blocks = sum(Path(file.path).parent.name == "blocks" for file in files)
    used_at = max((file.used_at_ns for file in files), default=0) // 10**9
    num_points = 0 if model_folder.name.startswith(MEMORY_PREFIX) else len(files) - num_blocks
    return _Usage(model_folder.name, sum(file.size_bytes for file in files), num_blocks, num_points, used_at)


def _cut(path: str, limit_bytes: int) -> None:
    with _opened(path) as folder:
        before = left = sum(file.size_bytes for file in folder.files())
        if folder.model_folders():
            with folder.locked():
                folder.drop_unfinished()
                left = folder.prune(limit_bytes)
    output.write(f"Freed {format_size(max(before - left, 0))}; {format_size(left)} left.\n")


@contextmanager
def _opened(name: str) -> Iterator[Folder]:
    try:
        path = Path(os.path.expanduser(name))  # noqa: PTH111  # leaves an unknown user's name as it is
        if not name or not path.is_dir():
            raise OptionError(f"{name!r} is not a folder.")
        yield Folder(path)
    except OSError as error:
        raise OptionError(f"Cannot use the cache in {name!r}: {error}") from None
