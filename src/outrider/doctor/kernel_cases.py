"""Runs single kernels on fixed inputs: each format's matmul, an encoder's attention, and the sampler."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from numpy.typing import NDArray

from outrider.backends import Arithmetic, Bytes, Chunk, Floats
from outrider.backends.native._native import (
    ITEM_PACKED_WORDS,
    SAMPLER_BYTES_PER_TOKEN,
    Device,
    Format,
    Matrix,
    Program,
    Sampler,
    matrix_bytes,
    staged_row_bytes,
)
from outrider.backends.native.device import open_device
from outrider.backends.native.grids import grid_of
from outrider.doctor.random_data import F16_FIELDS, StableGenerator, digest, draw_blocks

Hashes = dict[str, str]

FORMATS = tuple(Format.__members__)
OUTPUTS, DEPTH = 75, 768  # of every matrix
RULES: list[dict[str, Any]] = [
    {"temperature": 1.5},
    {"temperature": 1.5, "top_p": 0.8},
    {"temperature": 2, "top_k": 40, "top_p": 0.9, "min_p": 0.02},
]
_NO_RULE = {"top_k": 0, "top_p": 1, "min_p": 0, "presence_penalty": 0, "frequency_penalty": 0, "repetition_penalty": 1}


def new_sampler(device: Device, num_tokens: int, **rule: Any) -> Sampler:
    return Sampler(device, num_tokens, (), seed=1, bias=(), **_NO_RULE | rule)


def depth_of(kind: str, blocks: Bytes) -> int:
    depth, size = GGML_QUANT_SIZES[GGMLQuantizationType[kind]]
    return int(blocks.shape[1] // size * depth)


def repacked(device: Device, kind: str, blocks: Bytes, order: NDArray[np.int32] | None = None) -> Matrix:
    depth = depth_of(kind, blocks)
    memory = np.full(matrix_bytes(Format[kind], OUTPUTS, depth), 0xFF, np.uint8)
    matrix = Matrix(memory, Format[kind], OUTPUTS, depth, None, order, grid_of(Format[kind]))
    device.repack(matrix, blocks[:32], 0)
    device.repack(matrix, blocks[32:], 32)
    return matrix


def multiply(device: Device, kind: str, matrix: Matrix, x: Floats) -> Floats:
    program, out = Program(device, len(x)), np.empty((len(x), OUTPUTS), np.float32)
    staged = np.empty(len(x) * staged_row_bytes(Format[kind], x.shape[1]), np.uint8)
    program.matmul(x, [((matrix, staged), None, None, out)])
    program.run((), len(x))
    return out


def table_of(device: Device, matrix: Matrix, depth: int) -> Floats:
    """Its rows, as an embedding reads them."""
    program, out = Program(device, OUTPUTS), np.empty((OUTPUTS, depth), np.float32)
    program.embed(matrix, out)
    program.run([Chunk(range(OUTPUTS), 0, 0, (), 0, 0)], OUTPUTS)
    return out


def random_products(kind: str, arithmetic: Arithmetic) -> Floats:
    """A row's outputs each, for every shape of tile."""
    rng, device = StableGenerator(), open_device(1, arithmetic)
    x, matrix = rng.standard_normal((70, DEPTH), np.float32), _draw_matrix(rng, device, kind, [None])
    return np.vstack([multiply(device, kind, matrix, x[:rows]) for rows in (*range(1, 9), len(x))])


def attend_within_items(arithmetic: Arithmetic) -> Floats:
    """The first item has a second block of keys."""
    lengths, head_dim = (130, 1, 9), 24
    q, k, v = StableGenerator().standard_normal((3, sum(lengths), 2 * head_dim), np.float32)
    program, out = Program(open_device(1, arithmetic), len(q)), np.empty((len(q), 2 * head_dim), np.float32)
    program.item_attention(q, k, v, out, head_dim, 0.25, True, np.empty(ITEM_PACKED_WORDS * k.size, np.float32))
    program.run([Chunk([0] * length, 0, 0, (), 0, 0) for length in lengths], len(q))
    return out


def _draw_matrix(rng: StableGenerator, device: Device, kind: str, fills: Sequence[int | None]) -> Matrix:
    if kind in F16_FIELDS:
        shape = OUTPUTS // len(fills), DEPTH
        return repacked(device, kind, np.vstack([draw_blocks(rng, kind, shape, fill) for fill in fills]))
    matrix = Matrix(np.zeros(matrix_bytes(Format[kind], OUTPUTS, DEPTH), np.uint8), Format[kind], OUTPUTS, DEPTH, None)
    device.pack(matrix, rng.standard_normal((OUTPUTS, DEPTH), np.float32), 0)
    return matrix


def _inputs() -> Hashes:
    """It runs no kernel, so it tells a fault of NumPy's from one of ours."""
    rng = StableGenerator()
    return {
        "floats": digest(rng.standard_normal((OUTPUTS, DEPTH), np.float32).tobytes()),
        "blocks": digest(b"".join(draw_blocks(rng, kind, (4, DEPTH)).tobytes() for kind in ("Q4_K", "IQ1_M", "MXFP4"))),
    }


def _format(kind: str) -> Hashes:
    """A lone row, one tile and several tiles each have their own path. The last rows are as large as bytes go."""
    rng, device = StableGenerator(), open_device(1, "universal")
    x = rng.standard_normal((14, DEPTH), np.float32)
    x[-3:] = np.sign(x[-3]), np.ones(DEPTH), -np.ones(DEPTH)
    matrix = _draw_matrix(rng, device, kind, [None, 0, 0xFF])
    products = np.vstack([multiply(device, kind, matrix, x[-rows:]) for rows in (1, 4, 14)])
    return {"products": digest_finite(products), "rows": digest(table_of(device, matrix, DEPTH).tobytes())}


def _vocabulary() -> Hashes:
    """One that is long enough for the sampler's passes over runs of tokens."""
    logits = StableGenerator().standard_normal((5003,), np.float32) * np.float32(3)
    scratch = np.zeros(len(logits) * SAMPLER_BYTES_PER_TOKEN, np.uint8)
    samplers = [new_sampler(open_device(1, "universal"), len(logits), **rule) for rule in RULES]
    return {
        "tokens": digest([sampler.pick(logits, position, scratch) for sampler in samplers for position in range(100)]),
        "normalisers": digest([samplers[0].log_sum_exp(logits[first:]) for first in range(0, 5000, 99)]),
    }


def digest_finite(values: Floats) -> str:
    """The bits of a NaN are not defined, and would hide all else."""
    if not np.isfinite(values).all():
        raise ArithmeticError("a result is not finite")
    return digest(values.tobytes())


KERNEL_CASES: dict[str, Callable[[], Hashes]] = {
    "inputs": _inputs,
    "vocabulary": _vocabulary,
    **{kind: partial(_format, kind) for kind in FORMATS},
    "item-attention": lambda: {"rows": digest_finite(attend_within_items("universal"))},
}
