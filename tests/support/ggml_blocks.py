"""Random weights in ggml's quantised types. The gguf package reads K-quants, but cannot make them."""

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

# Where in a block they lie.
F16_FIELDS = {"Q8_0": [0], "Q5_0": [0], "Q4_0": [0], "Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208]}
_TYPICAL_LEVEL = {"Q8_0": 74, "Q5_0": 9, "Q4_0": 5, "Q4_K": 320, "Q5_K": 660, "Q6_K": 1370}


def draw_blocks(rng, kind, shape, fill=None):
    """Any bytes are a block, as long as its f16 fields are finite. Those keep rows near unit length."""
    depth, size = GGML_QUANT_SIZES[GGMLQuantizationType[kind]]
    blocks = rng.integers(0, 256, (*shape[:-1], shape[-1] // depth, size), np.uint8)
    if fill is not None:
        blocks[:] = fill
    for at in F16_FIELDS[kind]:  # a K-quant's are often subnormal
        factors = rng.normal(0, shape[-1] ** -0.5 / _TYPICAL_LEVEL[kind], (*blocks.shape[:-1], 1))
        blocks[..., at : at + 2] = factors.astype("<f2").view(np.uint8)
    return blocks.reshape(*shape[:-1], -1)
