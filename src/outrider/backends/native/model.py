"""A model's weights, scratch memory and programs."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from outrider import host
from outrider.backends import Arithmetic, Batch, Buffer, Bytes, EncoderWorkload, StateMemory
from outrider.backends.host_sampling import HostSampledModel, num_logit_rows
from outrider.backends.native._native import Device
from outrider.backends.native.device import bits_of, open_device
from outrider.backends.native.encoder import NativeEncoder
from outrider.backends.native.executable import NativeExecutable
from outrider.backends.native.layout import NativeLayout
from outrider.backends.native.loading import view_weights
from outrider.backends.native.memory import NativeMemory
from outrider.backends.native.packed_weights import PackedWeights, load_weights
from outrider.backends.native.program_writer import Operands
from outrider.backends.native.weight_cache import WeightCache
from outrider.checkpoints import TensorStore
from outrider.circuit import Weight
from outrider.host import reserve


class NativeBackend:
    """A kernel set, and the threads that run it."""

    def __init__(self, threads: int | None, arithmetic: Arithmetic = "native") -> None:
        self.threads = threads or host.usable_cores()
        self._device = open_device(self.threads, arithmetic)
        self.arithmetic = "universal" if self._device.is_universal else bits_of(self._device.isa)
        self.memory = NativeMemory()
        self._cache = WeightCache.from_environment()

    def halt(self) -> None:
        self._device.halt()

    def load(
        self, layout: Any, store: TensorStore, state: StateMemory, on_loaded: Callable[[int], None]
    ) -> "NativeModel":
        packed = load_weights(self._cache, layout, store, self._device, self.threads, on_loaded)
        return NativeModel(self._device, layout, packed, state)

    def load_encoder(
        self, workload: EncoderWorkload, store: TensorStore, on_loaded: Callable[[int], None]
    ) -> NativeEncoder:
        return NativeEncoder(self._device, self.threads, workload, store, on_loaded)


class NativeModel(HostSampledModel):
    """Packed weights, and a program for each graph. The programs share their temporaries."""

    def __init__(self, device: Device, layout: NativeLayout, packed: PackedWeights, state: StateMemory) -> None:
        memory = NativeMemory()
        kept, logs = ({name: memory.read(pool) for name, pool in pools.items()} for pools in (state.kept, state.logs))
        weights = view_weights(layout.weights, packed.data)
        operands = Operands(layout, weights, packed.mapped, reserve(layout.scratch_bytes), kept, logs)
        self._programs = {name: NativeExecutable(device, lowered, operands) for name, lowered in layout.graphs.items()}
        self.packed = packed
        super().__init__(self._programs, layout, memory, device)

    def run_graph(self, batch: Batch) -> Buffer:
        if batch.needs_all_hidden or batch.hidden:
            return super().run_graph(batch)
        counts = [max(num_logit_rows(wanted), 1) for wanted in batch.wanted or [None] * len(batch.chunks)]
        return self._programs[batch.graph].run_for_last_rows(batch.chunks, counts)

    def take_seconds(self) -> dict[str, float]:
        totals = Counter(super().take_seconds())
        for program in self._programs.values():
            totals.update(program.take_seconds())
        return dict(totals)

    def weight_bytes(self, weight: Weight) -> Bytes:
        return self.packed.data[weight]

    def weight_digest(self, weight: Weight) -> bytes:
        return self.packed.digest(weight)
