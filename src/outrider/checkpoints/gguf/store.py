"""Reads tensors from one or several GGUF files."""

import logging
import math
import os
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import TypeVar

import numpy as np
from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType
from gguf.quants import dequantize
from numpy.typing import NDArray

from outrider.checkpoints.gguf.header import Header, Tensor
from outrider.checkpoints.gguf.views import BLOCK_TYPES, View
from outrider.checkpoints.open_files import FLOAT_TYPES, widen_floats
from outrider.checkpoints.store import Aliases, Floats, Indices, TensorStore, check_rows
from outrider.errors import CheckpointError

_log = logging.getLogger(__name__)
_Item = TypeVar("_Item", bound=np.generic)


class GgufStore(TensorStore):
    def __init__(self, model: str, headers: Sequence[Header], views: Mapping[str, View], aliases: Aliases) -> None:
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
        types = [tensor.type.name for header in headers for tensor in header.tensors]
        if widened := [kind for kind in types if kind not in (*BLOCK_TYPES, *FLOAT_TYPES)]:
            _log.warning(
                "%s has %d tensors of type %s, which are widened at load and take more memory than in the file.",
                model,
                len(widened),
                " or ".join(sorted(set(widened))),
            )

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
        parts = [(places, widen(data, tensor.type)) for tensor, places, data in self._gather(name, view, rows)]
        values = _merge(parts) if parts else np.empty((0, view.width), np.float32)
        if view.columns is not None:
            values = values.take(view.columns(np.arange(view.width)), axis=1)
        if view.undo is not None:
            with np.errstate(all="ignore"):  # weights that are not finite show later, as logits that are not
                values = view.undo(values)
        return values.reshape(len(rows), *view.shape[1:])

    def block_type(self, name: str) -> str | None:
        return self._find(name).block_type if name in self else None

    def read_blocks(self, name: str, rows: range) -> NDArray[np.uint8]:
        view = self._find(name)
        if view.block_type is None:
            return super().read_blocks(name, rows)
        row_bytes = view.sources[0].bytes_of(view.width)
        parts = [(places, data) for _, places, data in self._gather(name, view, rows)]
        data = _merge(parts) if parts else np.empty((0, row_bytes), np.uint8)
        if (order := view.block_order) is not None:
            data = data.reshape(len(data), len(order), row_bytes // len(order)).take(order, axis=1)
        return data.reshape(len(rows), *view.shape[1:-1], row_bytes)

    def column_order(self, name: str) -> Indices | None:
        return self._find(name).column_order if name in self else None

    def _find(self, name: str) -> View:
        view = self._views.get(self._resolve(name))
        if view is None:
            raise CheckpointError(f"Tensor {name!r} is missing from {self._model}.")
        return view

    def _gather(self, name: str, view: View, rows: range) -> list[tuple[Tensor, Indices, NDArray[np.uint8]]]:
        """For each source that has some of the rows: their places in the result, and their bytes."""
        check_rows(name, view.shape, rows)
        per_row = math.prod(view.shape[1:]) // view.width
        wanted = view.rows(np.arange(rows.start * per_row, rows.stop * per_row))
        parts = []
        for tensor in view.sources:
            num_rows = math.prod(tensor.shape) // view.width
            places = np.flatnonzero((wanted >= 0) & (wanted < num_rows))
            if len(places):
                parts.append((tensor, places, self._read_rows(tensor, wanted[places], tensor.bytes_of(view.width))))
            wanted = wanted - num_rows
        return parts

    def _read_rows(self, tensor: Tensor, rows: Indices, row_bytes: int) -> NDArray[np.uint8]:
        """One read for each run of neighbours in the file."""
        ascending = np.sort(rows)
        data = np.empty((len(rows), row_bytes), np.uint8)
        cuts = np.flatnonzero(np.diff(ascending) != 1) + 1
        for first, end in pairwise([0, *cuts.tolist(), len(rows)]):
            offset = tensor.start + int(ascending[first]) * row_bytes
            self._files.fill(data[first:end], tensor.path, offset, tensor.name)
        return data if np.array_equal(rows, ascending) else data[np.searchsorted(ascending, rows)]


def widen(data: NDArray[np.uint8], kind: GGMLQuantizationType) -> Floats:
    """The last axis counts bytes in `data`, and values in the result."""
    if kind.name not in FLOAT_TYPES:
        with np.errstate(all="ignore"):
            return np.asarray(dequantize(data, kind), np.float32)
    stored = data.view(FLOAT_TYPES[kind.name])
    values = np.empty(stored.shape, np.float32)
    widen_floats(values, stored, kind.name)
    return values


def check_types(tensors: Collection[Tensor]) -> None:
    for kind, tensor in {tensor.type: tensor for tensor in tensors}.items():
        try:
            widen(np.zeros((1, GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
        except NotImplementedError:
            raise CheckpointError(
                f"Tensor {tensor.name!r} in {tensor.path} has the type {kind.name}, which Outrider does not read. "
                "Use another quantisation, such as Q4_K_M."
            ) from None


def _merge(parts: Sequence[tuple[Indices, NDArray[_Item]]]) -> NDArray[_Item]:
    first = parts[0][1]
    if len(parts) == 1:
        return first
    merged = np.empty((sum(len(places) for places, _ in parts), first.shape[1]), first.dtype)
    for places, rows in parts:
        merged[places] = rows
    return merged
