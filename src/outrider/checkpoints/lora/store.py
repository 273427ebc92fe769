"""A model's tensors with an adapter merged in, a few rows at a time. No merged copy is kept."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_hexdigest

from outrider.checkpoints.lora.adapter import Adapter, Update
from outrider.checkpoints.lora.merge import merge_rows
from outrider.checkpoints.store import Floats, Indices, TensorStore
from outrider.errors import CheckpointError

_PIECE_VALUES = 1 << 18  # merged at once, in doubles
_KEPT_TENSORS = 12  # of the adapter, as a matrix is read in many slabs, and a few matrices at once


class Place(NamedTuple):
    """Where a matrix lies in a tensor. The rows count over all of the tensor's axes but the last."""

    tensor: str
    rows: tuple[range, ...]
    columns: range | None = None  # None is all
    is_transposed: bool = False

    def row_indices(self) -> Indices:
        return np.concatenate([np.arange(rows.start, rows.stop, rows.step) for rows in self.rows])


@dataclass(frozen=True)
class Factors:
    """An update, as it adds to a tensor of this shape: a matrix, or a stack of them that share nothing."""

    update: Update
    shape: tuple[int, ...]
    scale: float
    is_flipped: bool  # B times A gives the transpose


class Patch(NamedTuple):
    """An update to one matrix. The adapter may know the matrix as part of another tensor than the base stores."""

    factors: Factors
    adapted: Place
    stored: Place


class MergedStore(TensorStore):
    """It closes the base store too.

    `replaced` gives the adapter's tensor for a name, and `renamed` the base's. The `hidden` names are other forms of
    replaced tensors, and so are to be passed over.
    """

    def __init__(
        self,
        base: TensorStore,
        adapter: Adapter,
        replaced: Mapping[str, str],
        renamed: Mapping[str, str],
        hidden: Collection[str],
    ) -> None:
        super().__init__(())
        self.base, self._own, self._digest = base, adapter.open_tensors(), adapter.digest
        self._replaced, self._renamed, self._hidden = replaced, renamed, hidden
        self._patches: dict[str, list[Patch]] = defaultdict(list)
        self._read_own = lru_cache(_KEPT_TENSORS)(partial(_read_finite, self._own, adapter.name))

    def add(self, patch: Patch) -> None:
        self._patches[patch.stored.tensor].append(patch)

    def close(self) -> None:
        self._read_own.cache_clear()
        self._own.close()
        self.base.close()

    def __contains__(self, name: object) -> bool:
        if not isinstance(name, str) or name in self._hidden:
            return False
        store, stored = self._find(name)
        return stored in store

    def identity(self) -> str:
        return xxh3_128_hexdigest(f"{self.base.identity()} {self._own.identity()}".encode() + self._digest)

    def origin(self) -> str:
        return self.base.origin()

    @property
    def names(self) -> Collection[str]:
        return {*self.base.names, *self._replaced, *self._renamed}.difference(self._hidden)

    def check(self, name: str, shape: Sequence[int]) -> None:
        store, stored = self._find(name)
        store.check(stored, shape)

    def read(self, name: str, rows: range | None = None) -> Floats:
        store, stored = self._find(name)
        values = store.read(stored, rows)
        if name not in self._patches:
            return values
        first = rows.start * prod(values.shape[1:-1]) if rows else 0
        base = values.reshape(-1, values.shape[-1])
        merged = base.copy()  # two patches may cover the same rows, if a circuit reads them twice
        for patch in self._patches[name]:
            if any(part.start < first + len(base) and first < part.stop for part in patch.stored.rows):
                self._apply(patch, base, merged, first)
        return merged.reshape(values.shape)

    def read_negative_exp(self, name: str, rows: range) -> Floats:
        store, stored = self._find(name)
        return store.read_negative_exp(stored, rows)

    def block_type(self, name: str) -> str | None:
        store, stored = self._find(name)
        return None if name in self._patches else store.block_type(stored)

    def read_blocks(self, name: str, rows: range) -> NDArray[np.uint8]:
        store, stored = self._find(name)
        return super().read_blocks(name, rows) if name in self._patches else store.read_blocks(stored, rows)

    def column_order(self, name: str) -> Indices | None:
        store, stored = self._find(name)
        return None if name in self._patches else store.column_order(stored)

    def _find(self, name: str) -> tuple[TensorStore, str]:
        if name in self._replaced:
            return self._own, self._replaced[name]
        return self.base, self._renamed.get(name, name)

    def _apply(self, patch: Patch, base: Floats, merged: Floats, first: int) -> None:
        """`base` has the stored tensor's rows from `first` on."""
        factors, adapted, stored = patch
        member, own_rows = np.divmod(adapted.row_indices(), factors.shape[-2])
        left, right = self._factors_of(factors, int(member[0]))
        right = right[:, _as_slice(adapted.columns)]
        if adapted.is_transposed != stored.is_transposed:
            left, right, own_rows = right.T, left[own_rows].T, np.arange(right.shape[1])
        magnitudes = self._read_own(factors.update.magnitude) if factors.update.magnitude else None
        rows, columns = stored.row_indices() - first, _as_slice(stored.columns)
        inside, step = np.flatnonzero((rows >= 0) & (rows < len(base))), max(_PIECE_VALUES // base.shape[1], 1)
        for some in (inside[start : start + step] for start in range(0, len(inside), step)):
            lengths = None if magnitudes is None else magnitudes.ravel()[own_rows[some]]
            piece = base[rows[some], columns]
            merged[rows[some], columns] = merge_rows(piece, left[own_rows[some]], right, factors.scale, lengths)

    def _factors_of(self, factors: Factors, member: int) -> tuple[Floats, Floats]:
        """[rows, rank] and [rank, columns]. A stack's members lie in blocks in A, and are interleaved in B."""
        a, b, count = self._read_own(factors.update.a), self._read_own(factors.update.b), prod(factors.shape[:-2])
        a, b = a.reshape(count, -1, a.shape[1])[member], b[:, member::count]
        return (a.T, b.T) if factors.is_flipped else (b, a)


def _read_finite(store: TensorStore, adapter: str, name: str) -> Floats:
    values = store.read(name)
    if not np.isfinite(values).all():
        raise CheckpointError(f"The adapter {adapter} is damaged: {name!r} has values that are not finite.")
    return values


def _as_slice(columns: range | None) -> slice:
    return slice(None) if columns is None else slice(columns.start, columns.stop, columns.step)
