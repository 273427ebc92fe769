"""Pools on a torch device, behind as much of NumPy's interface as the layers above use."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from outrider.backends import Bytes
from outrider.errors import OptionError


@contextmanager
def allocating(device: torch.device) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise OptionError(f"The device {device} has too little memory. Set a smaller memory.") from None


class DeviceBytes:
    """Indexing stays on the device. Only `np.asarray` copies to the host."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self.shape = tuple(tensor.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> "DeviceBytes":
        return DeviceBytes(self.tensor[index])

    def __setitem__(self, index: Any, value: "DeviceBytes | Bytes | int") -> None:
        source = value.tensor if isinstance(value, DeviceBytes) else torch.from_numpy(np.array(value, np.uint8))
        self.tensor[index] = source.to(self.tensor.device)

    def __array__(self, dtype: object = None, copy: object = None) -> Bytes:
        return self.tensor.to("cpu", copy=True).numpy()

    def reshape(self, *shape: int) -> "DeviceBytes":
        return DeviceBytes(self.tensor.view(*shape))

    def fill(self, value: int) -> None:
        self.tensor.fill_(value)
