"""Reads tensors from one or several GGUF files."""

import math
import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
from gguf.constants import GGMLQuantizationType
from gguf.quants import dequantize
from numpy.typing import NDArray

from outrider.checkpoints.gguf.header import Header
from outrider.checkpoints.gguf.tensor import Tensor
from outrider.checkpoints.gguf.views import JoinedView, View, Views, log_rates
from outrider.checkpoints.open_files import FLOAT_TYPES, widen_bytes
from outrider.checkpoints.store import Aliases, Floats, Indices, TensorStore, check_rows
from outrider.errors import CheckpointError


class GgufStore(TensorStore):
    """The tensors of a GGUF model, read through its family's views."""

    def __init__(self, model: str, headers: Sequence[Header], views: Views, aliases: Aliases) -> None:
        super().__init__(aliases)
        self._model, self._views = model, views
        try:
            for header in headers:
                try:
                    header.check_size(os.fstat(self._files.open(header.path)).st_size)
                except OSError as error:
                    raise CheckpointError(f"Cannot read {header.path}: {error.strerror}.") from None
        except BaseException:
            self.close()
            raise

    @property
    def names(self) -> Collection[str]:
        return self._views.keys()

    def check(self, name: str, shape: Sequence[int]) -> None:
        view = self._find(name)
        if view.shape != tuple(shape):
            raise view.mismatch(f"{name} of shape {list(shape)}")

    def read(self, name: str, rows: range | None = None) -> Floats:
        view = self._find(name)
        rows = range(view.shape[0]) if rows is None else rows
        check_rows(name, view.shape, rows)
        if isinstance(view, View):
            return self._read_values(view, rows)
        group_rows = view.shape[0] // view.parts[0].shape[0]
        groups = range(rows.start // group_rows, -(-rows.stop // group_rows))
        values = view.join(*(self._read_values(part, groups) for part in view.parts)).reshape(-1, view.shape[1])
        return np.ascontiguousarray(values[rows.start % group_rows :][: len(rows)])

    def read_negative_exp(self, name: str, rows: range) -> Floats:
        view = self._find(name)
        if not isinstance(view, View) or view.transform is not log_rates:
            return super().read_negative_exp(name, rows)
        check_rows(name, view.shape, rows)
        stored = self._read_values(replace(view, transform=None), rows)
        return np.where(stored <= 0, stored, np.float32("nan"))

    def block_type(self, name: str) -> str | None:
        return self._find(name).block_type if name in self else None

    def read_blocks(self, name: str, rows: range) -> NDArray[np.uint8]:
        view = self._find(name)
        if not isinstance(view, View) or view.block_type is None:
            return super().read_blocks(name, rows)
        check_rows(name, view.shape, rows)
        data = self._read_bytes(view, rows)
        row_bytes = data.shape[1]
        if (order := view.block_order) is not None:
            data = data.reshape(len(data), len(order), row_bytes // len(order)).take(order, axis=1)
        return data.reshape(len(rows), *view.shape[1:-1], row_bytes)

    def column_order(self, name: str) -> Indices | None:
        return self._find(name).column_order if name in self else None

    def _find(self, name: str) -> View | JoinedView:
        view = self._views.get(self._resolve(name))
        if view is None:
            raise CheckpointError(f"Tensor {name!r} is missing from {self._model}.")
        return view

    def _read_values(self, view: View, rows: range) -> Floats:
        if not rows:
            return np.empty((0, *view.shape[1:]), np.float32)
        values = widen(self._read_bytes(view, rows), view.tensor.type)
        if view.columns is not None:
            values = values.take(view.columns(np.arange(view.width)), axis=1)
        if view.transform is not None:
            with np.errstate(all="ignore"):  # weights that are not finite show later, as logits that are not
                values = view.transform(values)
        return values.reshape(len(rows), *view.shape[1:])

    def _read_bytes(self, view: View, rows: range) -> NDArray[np.uint8]:
        """The stored bytes of these rows, with one read for each run of neighbours in the file."""
        tensor, per_row = view.tensor, math.prod(view.shape[1:]) // view.width
        wanted = view.rows(np.arange(rows.start * per_row, rows.stop * per_row))
        ascending = np.sort(wanted)
        data = np.empty((len(wanted), tensor.bytes_of(view.width)), np.uint8)
        firsts = np.flatnonzero(np.diff(ascending, prepend=-2) != 1).tolist()
        for first, end in pairwise([*firsts, len(wanted)]):
            offset = tensor.start + int(ascending[first]) * data.shape[1]
            self._files.fill(data[first:end], tensor.path, offset, tensor.name)
        return data if np.array_equal(wanted, ascending) else data[np.searchsorted(ascending, wanted)]


def widen(data: NDArray[np.uint8], kind: GGMLQuantizationType) -> Floats:
    """Stored bytes as f32. The last axis counts bytes in `data`, and values in the result."""
    if kind.name in FLOAT_TYPES:
        return widen_bytes(data, kind.name)
    if kind is GGMLQuantizationType.I64:  # a drafter's token ids
        return data.view("<i8").astype(np.float32)
    with np.errstate(all="ignore"):
        return np.asarray(dequantize(data, kind), np.float32)


def check_types(tensors: Collection[Tensor]) -> None:
    """Raises CheckpointError if a tensor has a type that cannot be dequantised."""
    for kind, tensor in {tensor.type: tensor for tensor in tensors}.items():
        try:
            widen(np.zeros((1, tensor.block_bytes), np.uint8), kind)
        except NotImplementedError:
            raise CheckpointError(
                f"Tensor {tensor.name!r} in {tensor.path} has the type {kind.name}, which Outrider does not read. "
                "Use another quantisation, such as Q4_K_M."
            ) from None
