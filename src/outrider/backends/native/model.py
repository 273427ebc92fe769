"""A model's weights, scratch memory and programs."""

from collections.abc import Callable

from outrider.backends import StateMemory
from outrider.backends.native._native import Device
from outrider.backends.native.layout import Layout
from outrider.backends.native.loading import pack_weights, view_weights
from outrider.backends.native.routine import Memory, NativeRoutine
from outrider.checkpoints import TensorStore
from outrider.host import reserve


class NativeModel:
    """Its routines share their temporaries, so only one may run at a time."""

    def __init__(
        self, device: Device, layout: Layout, store: TensorStore, state: StateMemory, on_loaded: Callable[[int], None]
    ) -> None:
        self.weights_memory = reserve(layout.weights_bytes)
        pack_weights(device, store, layout.weights, self.weights_memory, on_loaded)
        weights = view_weights(layout.weights, self.weights_memory)
        memory = Memory(layout, weights, reserve(layout.scratch_bytes), state)
        self.routines = {name: NativeRoutine(device, lowered, memory) for name, lowered in layout.entries.items()}
