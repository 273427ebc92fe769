"""A torch device, and the models on it."""

import threading
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_128_digest

from outrider.backends import Bytes, EncoderWorkload, Floats, StateMemory
from outrider.backends.host_sampling import HostSampledModel
from outrider.backends.items import item_chunks
from outrider.backends.native.device import open_device
from outrider.backends.sources import find_source, read_member, read_rows, read_small
from outrider.backends.torch.executable import Operands, TorchExecutable
from outrider.backends.torch.layout import TorchLayout
from outrider.backends.torch.memory import TorchMemory, allocating, as_tensor, state_tensors
from outrider.checkpoints import TensorStore
from outrider.circuit import Weight
from outrider.errors import OptionError

_SLAB_VALUES = 1 << 22


class TorchBackend:
    """A torch device that has been shown to work."""

    def __init__(self, name: str, threads: int | None) -> None:
        try:
            probe = torch.ones(1, device=name)
            probe.cpu()
        except Exception as error:  # each kind of device has errors of its own
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise OptionError(f"torch cannot use the device {name!r}: {cause:.200}.") from None
        self.device = probe.device  # with its index: a bare "cuda" may be another device on the engine's thread
        if threads:
            torch.set_num_threads(threads)
        self.threads = torch.get_num_threads()
        self.arithmetic = f"torch on {self.device.type}"
        self.memory = TorchMemory(self.device)
        self.sampling_device = open_device(1)
        self.halted = threading.Event()

    def halt(self) -> None:
        self.halted.set()

    def load(
        self, layout: Any, store: TensorStore, state: StateMemory, on_loaded: Callable[[int], None]
    ) -> "TorchModel":
        with allocating(self.device), np.errstate(all="ignore"):
            return TorchModel(self, layout, store, state, on_loaded)

    def load_encoder(
        self, workload: EncoderWorkload, store: TensorStore, on_loaded: Callable[[int], None]
    ) -> "TorchEncoder":
        with allocating(self.device), np.errstate(all="ignore"):
            return TorchEncoder(self, TorchLayout(workload), store, on_loaded)


class TorchEncoder:
    """An encoder's weights as tensors, and an interpreter for each graph."""

    def __init__(
        self, backend: TorchBackend, layout: TorchLayout, store: TensorStore, on_loaded: Callable[[int], None]
    ) -> None:
        self._device = backend.device
        self._weights = _read_weights(layout, store, backend.device, on_loaded)
        operands = Operands(backend.device, self._weights, {}, {}, backend.halted, layout.group_keys)
        self._executables = {name: TorchExecutable(*graph, operands) for name, graph in layout.workload.graphs.items()}

    def run(
        self, graph: str, lengths: Sequence[int], given: Mapping[str, Floats], tokens: Sequence[int] | None = None
    ) -> Floats:
        inputs = {name: torch.tensor(rows, dtype=torch.float32, device=self._device) for name, rows in given.items()}
        return self._executables[graph].run(item_chunks(lengths, tokens), (), inputs).cpu().numpy()

    def run_in_turns(
        self, graph: str, lengths: Sequence[int], given: Mapping[str, Floats], tokens: Sequence[int] | None = None
    ) -> Generator[None, None, Floats]:
        yield  # only between runs
        return self.run(graph, lengths, given, tokens)

    def weight_digest(self, weight: Weight) -> bytes:
        return xxh3_128_digest(_as_bytes(self._weights[weight]).data)


class TorchModel(HostSampledModel):
    """Weights as tensors, and an interpreter for each graph."""

    def __init__(
        self,
        backend: TorchBackend,
        layout: TorchLayout,
        store: TensorStore,
        state: StateMemory,
        on_loaded: Callable[[int], None],
    ) -> None:
        self._weights = _read_weights(layout, store, backend.device, on_loaded)
        workload = layout.workload
        states = {state for graph, _ in workload.graphs.values() for state in graph.states}
        kept = {s.name: state_tensors(s, s.dtype(workload.formats), state.kept[s.name]) for s in states}
        logs = {name: as_tensor(log) for name, log in state.logs.items()}
        operands = Operands(backend.device, self._weights, kept, logs, backend.halted, layout.group_keys)
        executables = {name: TorchExecutable(*graph, operands) for name, graph in workload.graphs.items()}
        super().__init__(executables, layout, backend.memory, backend.sampling_device)

    def weight_bytes(self, weight: Weight) -> Bytes:
        return _as_bytes(self._weights[weight])

    def take_seconds(self) -> dict[str, float]:
        return {}


def _as_bytes(tensor: torch.Tensor) -> Bytes:
    return tensor.flatten().view(torch.uint8).cpu().numpy()


def _read_weights(
    layout: TorchLayout, store: TensorStore, device: torch.device, on_loaded: Callable[[int], None]
) -> dict[Weight, torch.Tensor]:
    sources = {weight: find_source(store, weight) for weight in layout.is_narrow}
    weights = {}
    for weight, is_narrow in layout.is_narrow.items():
        weights[weight] = _read(store, sources[weight], torch.bfloat16 if is_narrow else torch.float32, device)
        on_loaded(weights[weight].nbytes)
    return weights


def _read(store: TensorStore, weight: Weight, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if weight.stack_size:
        tensor = torch.empty(weight.stack_size, weight.out_features, weight.in_features, dtype=dtype, device=device)
        for member in range(weight.stack_size):
            tensor[member] = torch.from_numpy(read_member(store.read, weight, member))
    elif len(weight.shape) == 2:
        tensor = torch.empty(weight.num_rows, weight.in_features, dtype=dtype, device=device)
        rows = max(1, _SLAB_VALUES // weight.in_features)
        for first in range(0, weight.num_rows, rows):
            tensor[first : first + rows] = torch.from_numpy(read_rows(store.read, weight, first, first + rows))
    else:
        tensor = torch.from_numpy(read_small(store, weight)).to(device)
    return tensor
