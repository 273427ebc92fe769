"""Reads weights into their places, a slab at a time, so that no second copy of the model is ever held."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from outrider.backends import Bytes, Floats
from outrider.backends.native._native import COLUMN_GROUP, Device, Matrix
from outrider.backends.native.storage import Stored, member_pitch, packed_outputs
from outrider.checkpoints import TensorStore
from outrider.circuit import Transform, Weight
from outrider.errors import CheckpointError

_SLAB_VALUES = 1 << 20
_WIDEST_SCALE = 64.0

_Item = TypeVar("_Item", bound=np.generic)
_Read = Callable[[str, range], NDArray[_Item]]  # a tensor's rows, as floats or as the bytes of quantised blocks


@dataclass(frozen=True)
class LoadedWeights:
    matrices: dict[Weight, Matrix]
    small: dict[Weight, Floats]  # a vector as [1, width], and a convolution as [taps, channels]


def view_weights(places: Mapping[Weight, Stored], memory: Bytes) -> LoadedWeights:
    return LoadedWeights(
        {weight: _matrix(weight, place, memory) for weight, place in places.items() if place.format is not None},
        {weight: _small(weight, place, memory) for weight, place in places.items() if place.format is None},
    )


def pack_weights(
    device: Device, store: TensorStore, places: Mapping[Weight, Stored], memory: Bytes, on_loaded: Callable[[int], None]
) -> None:
    """Checks every tensor before it reads one. Reports each weight's bytes to `on_loaded`."""
    sources = {weight: _find(store, weight) for weight in places}
    with np.errstate(all="ignore"):  # weights that are not finite show later, as logits that are not
        for weight, place in places.items():
            source = sources[weight]
            if place.input_scales:
                memory[place.input_scales].view(np.float32)[:] = _input_scales(store, source)
            if place.input_order:
                memory[place.input_order].view(np.int32)[:] = np.asarray(store.column_order(source.name))
            if place.format is None:
                columns = _small(weight, place, memory).T
                columns[...] = _read_small(store, source).reshape(columns.shape)
            elif place.format.name == store.block_type(source.name.format(0)):
                matrix = _matrix(weight, place, memory)
                for first_row, blocks in _slabs(store.read_blocks, source):
                    device.repack(matrix, blocks, first_row)
            else:
                matrix = _matrix(weight, place, memory)
                for first_row, values in _slabs(store.read, source):
                    device.pack(matrix, values, first_row)
            on_loaded(place.end - place.data.start)


def _matrix(weight: Weight, place: Stored, memory: Bytes) -> Matrix:
    assert place.format is not None
    scales = memory[place.input_scales].view(np.float32) if place.input_scales else None
    order = memory[place.input_order].view(np.int32) if place.input_order else None
    return Matrix(memory[place.data], place.format, packed_outputs(weight), weight.depth, scales, order)


def _small(weight: Weight, place: Stored, memory: Bytes) -> Floats:
    return memory[place.data].view(np.float32).reshape(weight.shape[-1] if len(weight.shape) == 3 else 1, -1)


def _find(store: TensorStore, weight: Weight) -> Weight:
    """The weight, or the alternative to it that this checkpoint holds."""
    errors = []
    for source in sorted((weight, *weight.alternatives), key=lambda source: source.name.format(0) not in store):
        try:
            for name in source.names:
                store.check(name, source.shape)
        except CheckpointError as error:
            errors.append(error)
        else:
            return source
    raise errors[0]


def _read_small(store: TensorStore, weight: Weight) -> Floats:
    values = _read_rows(store.read, weight, 0, weight.num_rows)
    if weight.transform is Transform.ONE_PLUS:
        return 1 + values
    return -np.exp(values) if weight.transform is Transform.NEGATIVE_EXP else values


def _input_scales(store: TensorStore, weight: Weight) -> Floats:
    """Each input's typical weight, with every row counted at the same length.

    Training leaves small weights on the inputs that are large. Dividing a column by its scale, and multiplying its
    input instead, keeps rounding errors small where they would be amplified most. It needs no sample text.
    """
    energy = np.zeros(weight.shape[1], np.float64)
    for _, slab in _slabs(store.read, weight):
        squares = np.square(slab, out=slab)
        squares /= squares.sum(axis=1, keepdims=True) + np.float32(1e-30)
        energy += squares.sum(axis=0)
    scales = np.sqrt(energy / (energy.mean() + 1e-30)).clip(1 / _WIDEST_SCALE, _WIDEST_SCALE)
    return np.asarray(scales, np.float32)


def _slabs(read: _Read[_Item], weight: Weight) -> Iterator[tuple[int, NDArray[_Item]]]:
    if weight.members:
        pitch = member_pitch(weight)
        for member in range(weight.members):
            values = _read_member(read, weight, member)
            yield member * pitch, np.pad(values, ((0, pitch - len(values)), (0, 0))) if len(values) < pitch else values
        return
    rows = max(1, _SLAB_VALUES // weight.shape[1] // COLUMN_GROUP) * COLUMN_GROUP
    for first in range(0, weight.num_rows, rows):
        yield first, _read_rows(read, weight, first, first + rows)


def _read_member(read: _Read[_Item], stack: Weight, member: int) -> NDArray[_Item]:
    """[outputs, depth]"""
    assert stack.members
    if stack.is_split:
        values = read(stack.name.format(member), range(stack.shape[0]))
    else:
        share = stack.shape[0] // stack.members
        values = read(stack.name, range(member * share, (member + 1) * share))
        values = values.reshape(-1, values.shape[-1])
    if stack.rows:
        values = np.concatenate([values[rows.start : rows.stop] for rows in stack.rows])
    return np.ascontiguousarray(values.T) if stack.transposed else values


def _read_rows(read: _Read[_Item], weight: Weight, first: int, end: int) -> NDArray[_Item]:
    """`first` and `end` count the rows that the weight uses."""
    parts = []
    for stored in weight.row_ranges:
        if wanted := stored[max(first, 0) : max(end, 0)]:
            parts.append(read(weight.name, wanted))
        first, end = first - len(stored), end - len(stored)
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
