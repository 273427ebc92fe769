"""A tensor's entry in the header of a GGUF file."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # every family imports this module, and a safetensors model must not pay for importing gguf
    from gguf.constants import GGMLQuantizationType


@dataclass(frozen=True)
class Tensor:
    """A stored tensor's place, type and shape. It is in blocks of `block_values` values, which is 1 for floats."""

    name: str
    path: Path
    type: "GGMLQuantizationType"
    block_values: int
    block_bytes: int
    shape: tuple[int, ...]  # in numpy's order, the reverse of ggml's
    start: int

    def bytes_of(self, num_values: int) -> int:
        return num_values // self.block_values * self.block_bytes

    @property
    def end(self) -> int:
        return self.start + self.bytes_of(math.prod(self.shape))
