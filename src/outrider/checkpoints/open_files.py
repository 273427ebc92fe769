"""Reads a checkpoint's weight files at any offset."""

import hashlib
import os
from io import FileIO
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outrider import host
from outrider.checkpoints.usage import origin_of
from outrider.errors import CheckpointError

FLOAT_TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "F64": "<f8"}


class OpenFiles:
    """The open files of a store. They are read, never mapped: mapped pages would be a second resident copy."""

    def __init__(self) -> None:
        host.allow_many_files()
        self._files: dict[Path, FileIO] = {}

    def open(self, path: Path) -> int:
        """The descriptor, good until `close`. Raises OSError."""
        self._files[path] = FileIO(path)
        return self._files[path].fileno()

    def close(self) -> None:
        for file in self._files.values():
            file.close()

    def identity(self) -> str:
        stats = ((os.fstat(file.fileno()), host.changed_at(file.fileno())) for file in self._files.values())
        facts = [(stat.st_ino, stat.st_size, stat.st_mtime_ns, changed_at) for stat, changed_at in stats]
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]

    def origin(self) -> str:
        return next((origin_of(os.fstat(file.fileno())) for file in self._files.values()), "")

    def fill(self, values: NDArray[Any], path: Path, offset: int, tensor: str) -> None:
        try:
            count = host.read_into(self._files[path].fileno(), values.reshape(-1).view(np.uint8).data, offset)
        except OSError as error:
            raise CheckpointError(f"Cannot read {tensor!r} from {path}: {error.strerror}.") from None
        if count < values.nbytes:
            raise CheckpointError(f"{path} was truncated while tensor {tensor!r} was being read.")


def widen_floats(target: NDArray[np.float32], source: NDArray[Any], dtype: str) -> None:
    """Converts stored floats to f32, into `target`."""
    if dtype == "BF16":  # the high half of a float32
        bits = target.view(np.uint32)
        bits[:] = source
        bits <<= 16
    else:
        target[:] = source


def widen_bytes(data: NDArray[np.uint8], dtype: str) -> NDArray[np.float32]:
    """Stored floats as f32. The last axis counts bytes in `data`, and values in the result."""
    stored = data.view(FLOAT_TYPES[dtype])
    values = np.empty(stored.shape, np.float32)
    widen_floats(values, stored, dtype)
    return values
