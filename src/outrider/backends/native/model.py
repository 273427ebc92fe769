"""A model's weights, scratch memory and programs."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from outrider import backends, checkpoints, circuit, host
from outrider.backends import Bytes, StateMemory
from outrider.backends.host_sampling import HostSampledModel
from outrider.backends.native import _native
from outrider.backends.native._native import Device
from outrider.backends.native.device import open_device
from outrider.backends.native.executable import NativeExecutable, Operands
from outrider.backends.native.layout import NativeLayout
from outrider.backends.native.loading import pack_weights, view_weights
from outrider.backends.native.memory import NativeMemory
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
    """A kernel set, and the threads that run it."""

    def __init__(self, threads: int | None) -> None:
        self.threads = threads or host.usable_cores()
        self._device = open_device(self.threads)
        self.arithmetic, self.memory = self._device.isa, NativeMemory()

    def halt(self) -> None:
        self._device.halt()

    def load(
        self, layout: Any, store: TensorStore, state: StateMemory, on_loaded: Callable[[int], None]
    ) -> "NativeModel":
        return NativeModel(self._device, layout, _load_packed(self._device, layout, store, on_loaded), state)


class NativeModel(HostSampledModel):
    """Packed weights, and a program for each graph. The programs share their temporaries."""

    def __init__(self, device: Device, layout: NativeLayout, weights_memory: Bytes, state: StateMemory) -> None:
        memory = NativeMemory()
        kept, logs = ({name: memory.read(pool) for name, pool in pools.items()} for pools in (state.kept, state.logs))
        weights = view_weights(layout.weights, weights_memory)
        operands = Operands(layout, weights, reserve(layout.scratch_bytes), kept, logs)
        self._programs = {name: NativeExecutable(device, lowered, operands) for name, lowered in layout.graphs.items()}
        self.weights_memory, self._places = weights_memory, layout.weights
        super().__init__(self._programs, layout, memory, device)

    def take_seconds(self) -> dict[str, float]:
        totals = Counter(super().take_seconds())
        for program in self._programs.values():
            totals.update(program.take_seconds())
        return dict(totals)

    def weight_bytes(self, weight: circuit.Weight) -> Bytes:
        return self.weights_memory[self._places[weight].data.start : self._places[weight].end]


def _load_packed(device: Device, layout: NativeLayout, store: TensorStore, on_loaded: Callable[[int], None]) -> Bytes:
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
