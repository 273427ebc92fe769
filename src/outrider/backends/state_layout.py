"""Exports and imports state, for any order of its bytes that array views can describe."""

from collections.abc import Sequence

import numpy as np

from outrider.backends import BLOCK_TOKENS, Bytes
from outrider.circuit import State
from outrider.circuit.states import Array, StateDtype


class StateLayout:
    """The part of a backend's `Memory` that knows where a state's values lie. By default, its arrays lie end to end."""

    def views(self, state: State, dtype: StateDtype, data: Bytes) -> list[list[Array]]:
        """Each array of the state, [entries, rows of an entry, ...], as panels that join along the last axis."""
        views, start = [], 0
        for spec in state.arrays(dtype):
            end = start + entry_rows(state) * spec.size_bytes
            views.append([data[:, start:end].view(spec.dtype).reshape(len(data), entry_rows(state), *spec.shape)])
            start = end
        return views

    def export_state(self, state: State, dtype: StateDtype, data: Bytes) -> list[Array]:
        arrays = [np.concatenate(panels, axis=-1) for panels in self.views(state, dtype, data)]
        return [array.reshape(-1, *array.shape[2:]) for array in arrays]

    def import_state(self, state: State, dtype: StateDtype, arrays: Sequence[Array]) -> Bytes:
        rows = entry_rows(state)
        entry_bytes = rows * sum(spec.size_bytes for spec in state.arrays(dtype))
        data = np.zeros((-(-len(arrays[0]) // rows), entry_bytes), np.uint8)
        for panels, array in zip(self.views(state, dtype, data), arrays, strict=True):
            for index in range(len(data)):
                values, first = array[index * rows : (index + 1) * rows], 0
                for panel in panels:
                    panel[index, : len(values)] = values[..., first : first + panel.shape[-1]]
                    first += panel.shape[-1]
        return data


def entry_rows(state: State) -> int:
    """The tokens in a block, or the one value in a slot."""
    return BLOCK_TOKENS if state.is_paged else 1
