"""Reads a checkpoint's small files."""

import json
from pathlib import Path
from typing import Any

from outrider.errors import CheckpointError

LFS_POINTER_PREFIX = "version https://git-lfs"
LFS_POINTER_FAULT = "is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder."


def read_text(path: Path) -> str | None:
    """The file's text with no BOM and with Unix line ends, or None if there is no such file."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (FileNotFoundError, NotADirectoryError):
        return None
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{path} is not UTF-8 text (bad byte at offset {error.start}).") from None
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from None
    if text.startswith(LFS_POINTER_PREFIX):
        raise CheckpointError(f"{path} {LFS_POINTER_FAULT}")
    return text


def read_json(path: Path) -> dict[str, Any] | None:
    """The file's JSON object, or None if there is no such file."""
    text = read_text(path)
    if text is None:
        return None
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} must hold a JSON object, not a value of type {type(value).__name__}.")
    return value


def read_bytes(path: Path, offset: int, count: int) -> bytes:
    """`count` bytes from `offset` on, or fewer at the end of the file."""
    try:
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(count)
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from None
