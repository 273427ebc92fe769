"""A torch device, and the models on it."""

import threading
from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np
import torch

from outrider import host
from outrider.backends import Bytes, StateMemory
from outrider.backends.sources import find_source, read_member, read_rows, read_small
from outrider.backends.torch.executable import Memory, TorchExecutable
from outrider.backends.torch.layout import TorchLayout
from outrider.backends.torch.memory import DeviceBytes, allocating
from outrider.checkpoints import TensorStore
from outrider.circuit import Weight
from outrider.errors import OptionError
from outrider.state import StateDtype

_DTYPES = {
    StateDtype.F32: torch.float32,
    StateDtype.F16: torch.float16,
    StateDtype.BF16: torch.bfloat16,
    StateDtype.Q8: torch.int8,
}
_SLAB_VALUES = 1 << 22


class TorchBackend:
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
        self.arithmetic = f"torch on {self.device.type}"
        self.halted = threading.Event()

    def available_bytes(self) -> int:
        """A device that does not tell is taken to share the host's memory."""
        module = torch.get_device_module(self.device)
        if hasattr(module, "empty_cache"):  # torch keeps what a closed engine had, and the device counts it as used
            module.empty_cache()
        return module.mem_get_info(self.device)[0] if hasattr(module, "mem_get_info") else host.available_memory_bytes()

    def halt(self) -> None:
        self.halted.set()

    def reserve(self, size_bytes: int) -> Bytes:
        with allocating(self.device):
            if self.device.type == "cpu":  # its pages take no room until they are used
                return cast(Bytes, DeviceBytes(torch.from_numpy(host.reserve(size_bytes))))
            return cast(Bytes, DeviceBytes(torch.zeros(size_bytes, dtype=torch.uint8, device=self.device)))

    def load(
        self, layout: Any, store: TensorStore, state: StateMemory, on_loaded: Callable[[int], None]
    ) -> "TorchModel":
        with allocating(self.device), np.errstate(all="ignore"):
            return TorchModel(self, layout, store, state, on_loaded)


class TorchModel:
    def __init__(
        self,
        backend: TorchBackend,
        layout: TorchLayout,
        store: TensorStore,
        state: StateMemory,
        on_loaded: Callable[[int], None],
    ) -> None:
        sources = {weight: find_source(store, weight) for weight in layout.is_narrow}
        self._weights = {}
        for weight, is_narrow in layout.is_narrow.items():
            dtype = torch.bfloat16 if is_narrow else torch.float32
            self._weights[weight] = _read(store, sources[weight], dtype, backend.device)
            on_loaded(self._weights[weight].nbytes)
        dtypes = {key: _DTYPES[dtype] for key, dtype in layout.workload.formats.items()}
        kept, logs = _tensors(state.kept), _tensors(state.logs)
        memory = Memory(backend.device, self._weights, kept, logs, dtypes, backend.halted, layout.group_keys)
        self.executables = {name: TorchExecutable(*graph, memory) for name, graph in layout.workload.graphs.items()}

    def weight_bytes(self, weight: Weight) -> Bytes:
        return self._weights[weight].flatten().view(torch.uint8).cpu().numpy()


def _tensors(pools: Mapping[str, object]) -> dict[str, torch.Tensor]:
    return {name: pool.tensor for name, pool in pools.items() if isinstance(pool, DeviceBytes)}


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
