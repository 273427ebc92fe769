"""Reads tensors from one or several safetensors files, as float32."""

import math
import os
from collections.abc import KeysView, Sequence
from io import FileIO
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from outrider.checkpoints.header import TensorEntry, read_header
from outrider.checkpoints.shards import INDEX_FILE, no_weights_error, shard_names
from outrider.errors import CheckpointError

_STORED_AS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "F64": "<f8"}
_CHUNK_VALUES = 1 << 16  # a chunk stays in the L2 cache from its read to the end of its conversion


class TensorStore:
    """The weights in a folder. Several threads may read at once.

    Files are read, never mapped: mapped pages would count as a second resident copy of the model.
    A tensor that is not stored under a name with an alias's first prefix is sought under its second.
    """

    def __init__(self, folder: Path, aliases: Sequence[tuple[str, str]] = ()) -> None:
        self._aliases = aliases
        self._folder = folder
        self._files: dict[Path, FileIO] = {}
        self._entries: dict[str, TensorEntry] = {}
        names = shard_names(folder)
        if not names:
            raise no_weights_error(str(folder), [path.name for path in folder.glob("*")])
        try:
            for name in names:
                self._add_shard(folder / name)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        for file in self._files.values():
            file.close()

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self._lookup(name) is not None

    @property
    def names(self) -> KeysView[str]:
        return self._entries.keys()

    def check(self, name: str, shape: Sequence[int]) -> None:
        """Raises CheckpointError unless the tensor exists, can be read and has this shape."""
        entry = self._find(name)
        if entry.shape != tuple(shape):
            raise CheckpointError(
                f"Tensor {name!r} in {entry.path} has shape {list(entry.shape)}, "
                f"but config.json calls for {list(shape)}."
            )

    def read(self, name: str, rows: range | None = None) -> NDArray[np.float32]:
        """A fresh C-contiguous array of the whole tensor, or of a step-1 range of its first axis."""
        entry = self._find(name)
        stored = np.dtype(_STORED_AS[entry.dtype])
        shape, offset = entry.shape, entry.start
        if rows is not None:
            if not shape or rows.step != 1 or not 0 <= rows.start <= rows.stop <= shape[0]:
                raise ValueError(f"Cannot read {rows} of tensor {name!r}, which has shape {list(shape)}.")
            shape = (len(rows), *shape[1:])
            offset += rows.start * math.prod(shape[1:]) * stored.itemsize

        result = np.empty(shape, np.float32)
        values = result.reshape(-1)
        if stored == values.dtype:
            self._fill(values, entry, offset)
            return result
        scratch = np.empty(min(values.size, _CHUNK_VALUES), stored)
        for first in range(0, values.size, _CHUNK_VALUES):
            target = values[first : first + _CHUNK_VALUES]
            source = scratch[: target.size]
            self._fill(source, entry, offset + first * stored.itemsize)
            if entry.dtype == "BF16":  # the high half of a float32
                bits = target.view(np.uint32)
                bits[:] = source
                bits <<= 16
            else:
                target[:] = source
        return result

    def _add_shard(self, path: Path) -> None:
        try:
            file = self._files[path] = FileIO(path)
            entries = read_header(path, file.fileno())
        except FileNotFoundError:
            raise CheckpointError(f"{path} is missing, though {INDEX_FILE} lists it. Download it again.") from None
        except OSError as error:
            raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from None
        for entry in entries:
            first = self._entries.setdefault(entry.name, entry)
            if first is not entry:
                raise CheckpointError(f"Tensor {entry.name!r} is stored twice, in {first.path} and in {path}.")

    def _lookup(self, name: str) -> TensorEntry | None:
        others = (other + name.removeprefix(prefix) for prefix, other in self._aliases if name.startswith(prefix))
        return next(filter(None, map(self._entries.get, (name, *others))), None)

    def _find(self, name: str) -> TensorEntry:
        entry = self._lookup(name)
        if entry is None:
            raise CheckpointError(f"Tensor {name!r} is missing from the weights in {self._folder}.")
        if entry.dtype not in _STORED_AS:
            raise CheckpointError(
                f"Tensor {name!r} in {entry.path} has dtype {entry.dtype}, but only {', '.join(_STORED_AS)} "
                "can be loaded. Use the model's unquantised release."
            )
        return entry

    def _fill(self, values: NDArray[Any], entry: TensorEntry, offset: int) -> None:
        descriptor = self._files[entry.path].fileno()
        unfilled = values.view(np.uint8).data
        while unfilled:  # one call may return less than was asked for
            try:
                count = os.preadv(descriptor, [unfilled], offset)
            except OSError as error:
                raise CheckpointError(f"Cannot read {entry.name!r} from {entry.path}: {error.strerror}.") from None
            if count == 0:
                raise CheckpointError(f"{entry.path} was truncated while tensor {entry.name!r} was being read.")
            unfilled = unfilled[count:]
            offset += count
