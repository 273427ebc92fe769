"""Random weights in ggml's quantised types. The gguf package reads them all, but can make few."""

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

# Where in a block they lie. IQ1_M's is spread over four nibbles, and the FP4 types have bytes for scales.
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


def draw_blocks(rng, kind, shape, fill=None):
    """Any bytes are a block, as long as its scales are finite. Those keep rows near unit length."""
    depth, size = GGML_QUANT_SIZES[GGMLQuantizationType[kind]]
    blocks = rng.integers(0, 256, (*shape[:-1], shape[-1] // depth, size), np.uint8)
    if fill is not None:
        blocks[:] = fill
    spread, each = shape[-1] ** -0.5 / _TYPICAL_LEVEL[kind], (*blocks.shape[:-1], 1)
    for at in F16_FIELDS[kind]:  # a K-quant's are often subnormal
        blocks[..., at : at + 2] = rng.normal(0, spread, each).astype("<f2").view(np.uint8)
    if kind == "IQ1_M":
        nibbles = rng.normal(0, spread, each).astype("<f2").view("<u2") >> np.arange(0, 16, 4) & 15
        blocks[..., 49::2] = blocks[..., 49::2] & 15 | nibbles << 4
    elif kind == "MXFP4":
        blocks[..., :1] = round(127 + np.log2(spread)) + rng.integers(-2, 2, each)
    elif kind == "NVFP4":  # subnormal ones too
        blocks[..., :4] %= 16
    return blocks.reshape(*shape[:-1], -1)
