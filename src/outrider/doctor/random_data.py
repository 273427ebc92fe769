"""Random weights and prompts. From a `StableGenerator` they have the same bits on every system.

So only arithmetic that IEEE 754 defines to the last bit may shape them: `sqrt`, but not `pow`.
"""

import hashlib
import json
import math
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from numpy.typing import NDArray

from outrider.backends import Bytes, Floats
from outrider.circuit import Transform, Weight

Shape = tuple[int, ...]

# Where a block's f16 scales lie. IQ1_M's is spread over four nibbles, and the FP4 types have bytes for scales.
F16_FIELDS = {
    "Q8_0": [0], "Q5_0": [0], "Q4_0": [0], "Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208],
    "Q5_1": [0, 2], "Q4_1": [0, 2], "Q3_K": [108], "Q2_K": [80, 82], "MXFP4": [], "NVFP4": [],
    "IQ4_NL": [0], "IQ4_XS": [0], "IQ3_S": [0], "IQ3_XXS": [0], "IQ2_S": [0], "IQ2_XS": [0], "IQ2_XXS": [0],
    "IQ1_M": [], "IQ1_S": [0],
}  # fmt: skip
_TYPICAL_LEVEL = {
    "Q8_0": 74, "Q5_0": 9, "Q4_0": 5, "Q4_K": 320, "Q5_K": 660, "Q6_K": 1370,
    "Q5_1": 18, "Q4_1": 9, "Q3_K": 43, "Q2_K": 19, "MXFP4": 3, "NVFP4": 3,
    "IQ4_NL": 68, "IQ4_XS": 1250, "IQ3_S": 140, "IQ3_XXS": 140, "IQ2_S": 50, "IQ2_XS": 50, "IQ2_XXS": 50,
    "IQ1_M": 7, "IQ1_S": 7,
}  # fmt: skip


class StableGenerator:
    """The few draws of NumPy's `Generator` that are needed here.

    NumPy keeps only its raw bits the same between versions, and its normals call the C library.
    """

    def __init__(self) -> None:
        self._bits = np.random.PCG64(0)

    def integers(self, low: int, high: int, size: Shape, dtype: type[np.integer[Any]] = np.int64) -> NDArray[Any]:
        return ((self._bits.random_raw(size) >> 32).astype(np.int64) % (high - low) + low).astype(dtype)

    def normal(self, mean: float, spread: float, size: Shape) -> NDArray[np.float64]:
        """Nearly so: a sum of three uniforms."""
        sums: NDArray[np.float64] = self.integers(-(2**30), 2**30, (3, *size)).sum(axis=0, dtype=np.float64)
        return sums * (spread / 2**30) + mean

    def standard_normal(self, size: Shape, dtype: type[np.float32]) -> Floats:
        return self.normal(0, 1, size).astype(dtype)


Generator = StableGenerator | np.random.Generator


def as_generator(seed: int | Generator) -> Generator:
    return np.random.default_rng(seed) if isinstance(seed, int) else seed


def digest(data: object) -> str:
    """Of bytes, or of plain values. JSON writes a float in full."""
    return hashlib.sha256(data if isinstance(data, bytes) else json.dumps(data).encode()).hexdigest()[:16]


def token_ids(count: int, name: str = "prompt") -> list[int]:
    """A prompt for any of the models."""
    return [byte % 59 for byte in hashlib.shake_128(name.encode()).digest(count)]


def draw_weight(rng: Generator, weight: Weight) -> Floats:
    values = rng.standard_normal(weight.shape, np.float32)
    if len(weight.shape) > 1:
        return values * np.float32(1.5 / math.sqrt(weight.shape[-1]))
    scales_by_itself = (
        "norm" in weight.name or weight.name.endswith(("scale", "scalar"))
    ) and weight.transform is Transform.NONE
    mean = -2 if weight.name.endswith("A_log") else int(scales_by_itself)  # slow decays, so that old tokens still count
    return values * np.float32(0.3) + np.float32(mean)


def draw_blocks(rng: Generator, kind: str, shape: Shape, fill: int | None = None) -> Bytes:
    """Weights in one of ggml's types. Any bytes are a block if its scales are finite; these keep rows near length 1."""
    depth, size = GGML_QUANT_SIZES[GGMLQuantizationType[kind]]
    blocks: Bytes = rng.integers(0, 256, (*shape[:-1], shape[-1] // depth, size), np.uint8)
    if fill is not None:
        blocks[:] = fill
    spread, each = 1 / math.sqrt(shape[-1]) / _TYPICAL_LEVEL[kind], (*blocks.shape[:-1], 1)
    for at in F16_FIELDS[kind]:  # a K-quant's are often subnormal
        blocks[..., at : at + 2] = rng.normal(0, spread, each).astype("<f2").view(np.uint8)
    if kind == "IQ1_M":
        nibbles = rng.normal(0, spread, each).astype("<f2").view("<u2") >> np.arange(0, 16, 4) & 15
        blocks[..., 49::2] = blocks[..., 49::2] & 15 | nibbles << 4
    elif kind == "MXFP4":
        blocks[..., :1] = round(127 + math.log2(spread)) + rng.integers(-2, 2, each)
    elif kind == "NVFP4":  # subnormal ones too
        blocks[..., :4] %= 16
    return blocks.reshape(*shape[:-1], -1)
