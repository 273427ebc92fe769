"""Reads tensors from one or several safetensors files, as float32."""

import math
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from outrider.checkpoints.open_files import FLOAT_TYPES, widen_floats
from outrider.checkpoints.quantised import Quantisation, QuantisedTensor, find_undeclared
from outrider.checkpoints.row_shards import ShardedTable, find_sharded_tables
from outrider.checkpoints.safetensors_header import TensorEntry, read_header
from outrider.checkpoints.shards import INDEX_FILE, no_weights_error, shard_names
from outrider.checkpoints.store import Aliases, Floats, TensorStore, check_rows
from outrider.errors import CheckpointError

_CHUNK_VALUES = 1 << 16  # a chunk stays in the L2 cache from its read to the end of its conversion

_Tensor = TensorEntry | QuantisedTensor | ShardedTable


class SafetensorsStore(TensorStore):
    """The tensors of one or several safetensors files."""

    def __init__(
        self, folder: Path, aliases: Aliases = (), quantisation: Quantisation | None = None, files: Sequence[str] = ()
    ) -> None:
        """Opens these files of the folder or, given none, those of the checkpoint in it."""
        super().__init__(aliases)
        self._folder = folder
        self._entries: dict[str, TensorEntry] = {}
        names = files or shard_names(folder)
        if not names:
            raise no_weights_error(str(folder), [path.name for path in folder.glob("*")])
        try:
            for name in names:
                self._add_shard(folder / name)
            tables = list(find_sharded_tables(self._entries))
            shards = {shard.name for table in tables for shard in table.shards}
            entries = {name: entry for name, entry in self._entries.items() if name not in shards}
            self._tensors: dict[str, _Tensor] = {**entries, **{table.name: table for table in tables}}
            for tensor in quantisation.find(entries) if quantisation else find_undeclared(entries):
                del self._tensors[tensor.codes.name], self._tensors[tensor.scales.name]
                self._tensors[tensor.name] = tensor
        except BaseException:
            self.close()
            raise

    @property
    def names(self) -> Collection[str]:
        return self._tensors.keys()

    def check(self, name: str, shape: Sequence[int]) -> None:
        entry = self._find(name)
        if entry.shape != tuple(shape):
            raise CheckpointError(
                f"Tensor {name!r} in {entry.path} has shape {list(entry.shape)}, "
                f"but config.json calls for {list(shape)}."
            )

    def read(self, name: str, rows: range | None = None) -> Floats:
        entry = self._find(name)
        if rows is not None:
            check_rows(name, entry.shape, rows)
        if not isinstance(entry, TensorEntry):
            return entry.read(range(entry.shape[0]) if rows is None else rows, self._read_bytes)
        stored = np.dtype(FLOAT_TYPES[entry.dtype])
        shape, offset = entry.shape, entry.start
        if rows is not None:
            shape = (len(rows), *shape[1:])
            offset += rows.start * math.prod(shape[1:]) * stored.itemsize

        result = np.empty(shape, np.float32)
        values = result.reshape(-1)
        if stored == values.dtype:
            self._files.fill(values, entry.path, offset, entry.name)
            return result
        scratch = np.empty(min(values.size, _CHUNK_VALUES), stored)
        for first in range(0, values.size, _CHUNK_VALUES):
            target = values[first : first + _CHUNK_VALUES]
            source = scratch[: target.size]
            self._files.fill(source, entry.path, offset + first * stored.itemsize, entry.name)
            widen_floats(target, source, entry.dtype)
        return result

    def read_integers(self, name: str, length: int) -> list[int]:
        """A vector of whole numbers."""
        entry = self._entries.get(self._resolve(name))
        if entry is None or entry.dtype not in ("I32", "I64") or entry.shape != (length,):
            raise CheckpointError(f"The weights in {self._folder} lack {name!r} as {length:,} whole numbers.")
        values: list[int] = self._read_bytes(entry, range(length)).view(f"<i{int(entry.dtype[1:]) // 8}")[:, 0].tolist()
        return values

    def block_type(self, name: str) -> str | None:
        tensor = self._tensors.get(self._resolve(name))
        return tensor.block_type if isinstance(tensor, QuantisedTensor) else None

    def read_blocks(self, name: str, rows: range) -> NDArray[np.uint8]:
        tensor = self._find(name)
        if not isinstance(tensor, QuantisedTensor) or tensor.block_type is None:
            return super().read_blocks(name, rows)
        check_rows(name, tensor.shape, rows)
        return tensor.read_blocks(rows, self._read_bytes)

    def _read_bytes(self, entry: TensorEntry, rows: range) -> NDArray[np.uint8]:
        data = np.empty((len(rows), (entry.end - entry.start) // math.prod(entry.shape[:1])), np.uint8)
        self._files.fill(data, entry.path, entry.start + rows.start * data.shape[1], entry.name)
        return data

    def _add_shard(self, path: Path) -> None:
        try:
            entries = read_header(path, self._files.open(path))
        except FileNotFoundError:
            raise CheckpointError(f"{path} is missing, though {INDEX_FILE} lists it. Download it again.") from None
        except OSError as error:
            raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from None
        for entry in entries:
            first = self._entries.setdefault(entry.name, entry)
            if first is not entry:
                raise CheckpointError(f"Tensor {entry.name!r} is stored twice, in {first.path} and in {path}.")

    def _find(self, name: str) -> _Tensor:
        entry = self._tensors.get(self._resolve(name))
        if entry is None:
            raise CheckpointError(f"Tensor {name!r} is missing from the weights in {self._folder}.")
        if isinstance(entry, TensorEntry) and entry.dtype not in FLOAT_TYPES:
            raise CheckpointError(
                f"Tensor {name!r} in {entry.path} has dtype {entry.dtype}, but only {', '.join(FLOAT_TYPES)} "
                "can be loaded without scales and a quantization_config that explains them."
            )
        return entry
