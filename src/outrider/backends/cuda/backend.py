"""A GPU, and the host's threads beside it."""

from collections.abc import Callable
from functools import partial
from threading import Event
from typing import Any

from outrider import host
from outrider.backends import EncoderWorkload, StateMemory
from outrider.backends.cuda import devices
from outrider.backends.cuda.memory import CudaMemory
from outrider.backends.cuda.model import CudaModel
from outrider.backends.cuda.self_check import check_once
from outrider.backends.native.device import open_device
from outrider.backends.native.encoder import NativeEncoder
from outrider.backends.native.model import NativeModel
from outrider.backends.native.packed_weights import load_weights
from outrider.backends.native.weight_cache import WeightCache
from outrider.checkpoints import TensorStore


class CudaBackend:
    """The CPU packs the weights, as the native backend would, and so the two share the weight cache's entries."""

    arithmetic = "universal"

    def __init__(self, device: str, threads: int | None) -> None:
        self._driver, self._is_real = devices.open_driver(device), device != devices.EMULATED
        self.gpu_name = f"the {self._driver.name}" if self._is_real else self._driver.name
        self.threads = threads or host.usable_cores()
        self.memory = CudaMemory(self._driver)
        self._cpu, self._halted = open_device(self.threads, "universal"), Event()

    def halt(self) -> None:
        self._halted.set()
        self._cpu.halt()

    def load(self, layout: Any, store: TensorStore, state: StateMemory, on_loaded: Callable[[int], None]) -> CudaModel:
        packed = load_weights(WeightCache.from_environment(), layout.native, store, self._cpu, self.threads, on_loaded)
        model = CudaModel(self._driver, self._cpu, layout, packed, state, self._halted)
        if self._is_real:
            check_once(self._driver, layout, model, state, partial(NativeModel, self._cpu, layout.native, packed))
        return model

    def load_encoder(
        self, workload: EncoderWorkload, store: TensorStore, on_loaded: Callable[[int], None]
    ) -> NativeEncoder:
        """An encoder's ops have no GPU kernels, so it runs on the host."""
        return NativeEncoder(self._cpu, self.threads, workload, store, on_loaded)
