"""Reads weights into their places, a slab at a time, so that no second copy of the model is ever held."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from outrider.backends import Bytes, Floats
from outrider.backends.native._native import COLUMN_GROUP, Device, Matrix
from outrider.backends.native.storage import Stored, member_pitch, packed_outputs
from outrider.backends.sources import Item, Read, find_source, read_member, read_rows, read_small
from outrider.checkpoints import TensorStore
from outrider.circuit import Weight

_SLAB_VALUES = 1 << 20
_WIDEST_SCALE = 64.0


@dataclass(frozen=True)
class LoadedWeights:
    """A model's weights as the kernels take them: views of one block of memory."""

    matrices: dict[Weight, Matrix]
    small: dict[Weight, Floats]  # a vector as [1, width], and a convolution as [taps, channels]


def view_weights(places: Mapping[Weight, Stored], memory: Bytes) -> LoadedWeights:
    """Views each weight at its place in `memory`, with no copy."""
    return LoadedWeights(
        {weight: _matrix(weight, place, memory) for weight, place in places.items() if place.format is not None},
        {weight: _small(weight, place, memory) for weight, place in places.items() if place.format is None},
    )


def pack_weights(
    device: Device, store: TensorStore, places: Mapping[Weight, Stored], memory: Bytes, on_loaded: Callable[[int], None]
) -> None:
    """Packs the store's weights into `memory`, and reports each one's bytes to `on_loaded`.

    Every tensor is checked before the first is read.
    """
    sources = {weight: find_source(store, weight) for weight in places}
    with np.errstate(all="ignore"):  # weights that are not finite show later, as logits that are not
        for weight, place in places.items():
            source = sources[weight]
            if place.input_scales:
                memory[place.input_scales].view(np.float32)[:] = _input_scales(store, source)
            if place.input_order:
                memory[place.input_order].view(np.int32)[:] = np.asarray(store.column_order(source.name))
            if place.format is None:
                columns = _small(weight, place, memory).T
                columns[...] = read_small(store, source).reshape(columns.shape)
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
    return Matrix(memory[place.data], place.format, packed_outputs(weight), weight.in_features, scales, order)


def _small(weight: Weight, place: Stored, memory: Bytes) -> Floats:
    return memory[place.data].view(np.float32).reshape(weight.shape[-1] if len(weight.shape) == 3 else 1, -1)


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


def _slabs(read: Read[Item], weight: Weight) -> Iterator[tuple[int, NDArray[Item]]]:
    """The weight in runs of rows, each with the index of its first row in the packed matrix."""
    if weight.stack_size:
        pitch = member_pitch(weight)
        for member in range(weight.stack_size):
            values = read_member(read, weight, member)
            yield member * pitch, np.pad(values, ((0, pitch - len(values)), (0, 0))) if len(values) < pitch else values
        return
    rows = max(1, _SLAB_VALUES // weight.shape[1] // COLUMN_GROUP) * COLUMN_GROUP
    for first in range(0, weight.num_rows, rows):
        yield first, read_rows(read, weight, first, first + rows)
