"""The torch backend's memory: tensors on its device, with each state's arrays end to end."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from outrider import host
from outrider.backends import BLOCK_TOKENS, Buffer
from outrider.backends.state_layout import StateLayout, entry_rows
from outrider.circuit import KvCache, State
from outrider.circuit.states import StateDtype
from outrider.errors import OptionError


@contextmanager
def allocating(device: torch.device) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise OptionError(f"The device {device} has too little memory. Set a smaller memory.") from None


class TorchMemory(StateLayout):
    """A device's memory, in which a `Buffer` is a tensor."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def available_bytes(self) -> int:
        """A device that does not tell is taken to share the host's memory."""
        module = torch.get_device_module(self._device)
        if hasattr(module, "empty_cache"):  # torch keeps what a closed engine had, and the device counts it as used
            module.empty_cache()
        if hasattr(module, "mem_get_info"):
            return module.mem_get_info(self._device)[0]
        return host.available_memory_bytes()

    def reserve(self, *shape: int) -> Buffer:
        if self._device.type == "cpu":  # its pages take no room until they are used
            return torch.from_numpy(host.reserve(math.prod(shape)).reshape(shape))
        with allocating(self._device):
            return torch.zeros(shape, dtype=torch.uint8, device=self._device)

    def view(self, buffer: Buffer, dtype: type[np.generic], *shape: int) -> Buffer:
        tensor = as_tensor(buffer)
        return tensor.view(_torch_dtype(dtype)).view(shape) if tensor.numel() else tensor.new_empty(shape)

    def read(self, buffer: Buffer) -> NDArray[Any]:
        return as_tensor(buffer).contiguous().cpu().numpy()

    def copy(self, source: Buffer, target: Buffer) -> None:
        as_tensor(target).copy_(torch.tensor(source) if isinstance(source, np.ndarray) else as_tensor(source))

    def copy_as_bf16(self, source: Buffer, target: Buffer, rows: Sequence[int]) -> None:
        as_tensor(target).view(torch.bfloat16)[list(rows)] = as_tensor(source).bfloat16()

    def split_kv(self, cache: KvCache, dtype: StateDtype, blocks: Buffer) -> tuple[Buffer, Buffer]:
        key_bytes = BLOCK_TOKENS * cache.arrays(dtype)[0].size_bytes
        return blocks[:, :key_bytes], blocks[:, key_bytes:]


def as_tensor(buffer: Buffer) -> Tensor:
    """It shares the memory."""
    return torch.as_tensor(buffer)


def state_tensors(state: State, dtype: StateDtype, entries: Buffer) -> list[Tensor]:
    """Views of a state's arrays, each [blocks, tokens, ...] or [slots, ...]."""
    specs, rows = state.arrays(dtype), entry_rows(state)
    parts = as_tensor(entries).split([rows * spec.size_bytes for spec in specs], 1)
    leading = (rows,) if state.is_paged else ()
    return [
        part.view(torch.bfloat16 if spec.dtype == np.uint16 else _torch_dtype(spec.dtype)).unflatten(
            1, leading + spec.shape
        )
        for part, spec in zip(parts, specs, strict=True)
    ]


def _torch_dtype(dtype: DTypeLike) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype
