"""A model's weights, scratch memory and programs."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from outrider import backends, checkpoints, circuit
from outrider.backends import Bytes, StateMemory
from outrider.backends.native import _native
from outrider.backends.native._native import Device
from outrider.backends.native.executable import Memory, NativeExecutable
from outrider.backends.native.layout import Layout
from outrider.backends.native.loading import pack_weights, view_weights
from outrider.backends.native.weight_cache import WeightCache
from outrider.checkpoints import TensorStore
from outrider.host import reserve


def _packing_version() -> str:
    """A digest of all the code between a file and its packed bytes: unlike a number, no one can forget to raise it."""
    folders = [Path(package.__file__).parent for package in (backends, checkpoints, circuit) if package.__file__]
    digest = xxhash.xxh3_128(np.__version__.encode())
    for path in [Path(_native.__file__), *sorted(path for folder in folders for path in folder.rglob("*.py"))]:
        digest.update(path.read_bytes())
    return digest.hexdigest()


_PACKING_VERSION = _packing_version()  # at import, as an upgrade may replace the files under a running process


class NativeBackend:
    reserve = staticmethod(reserve)

    def __init__(self, device: Device) -> None:
        self.arithmetic, self._device = device.isa, device

    def halt(self) -> None:
        self._device.halt()

    def load(
        self, layout: Any, store: TensorStore, state: StateMemory, on_loaded: Callable[[int], None]
    ) -> "NativeModel":
        return NativeModel(self._device, layout, store, state, on_loaded)


class NativeModel:
    """Its executables share their temporaries, so only one may run at a time."""

    def __init__(
        self, device: Device, layout: Layout, store: TensorStore, state: StateMemory, on_loaded: Callable[[int], None]
    ) -> None:
        self.weights_memory = _load_packed(device, layout, store, on_loaded)
        memory = Memory(layout, view_weights(layout.weights, self.weights_memory), reserve(layout.scratch_bytes), state)
        self.executables = {name: NativeExecutable(device, lowered, memory) for name, lowered in layout.graphs.items()}
        self._places = layout.weights

    def weight_bytes(self, weight: circuit.Weight) -> Bytes:
        return self.weights_memory[self._places[weight].data.start : self._places[weight].end]


def _load_packed(device: Device, layout: Layout, store: TensorStore, on_loaded: Callable[[int], None]) -> Bytes:
    unreported_bytes = layout.weights_bytes

    def pack() -> Bytes:
        nonlocal unreported_bytes
        memory, unreported_bytes = reserve(layout.weights_bytes), 0
        pack_weights(device, store, layout.weights, memory, on_loaded)
        return memory

    if (cache := WeightCache.from_environment()) is None:
        return pack()
    key = repr((_PACKING_VERSION, device.isa, store.identity(), layout.weights))
    memory = cache.fetch(key.encode(), layout.weights_bytes, pack)
    on_loaded(unreported_bytes)
    return memory
