"""Writes a GGUF file of Qwen3.5-35B-A3B's shape, whose matrices are random blocks of ggml's quantised types.

It costs what the real model costs per step. Its text means nothing, and its tokens choose experts almost evenly.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import gguf
import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from benchmarks.commands import ROOT
from benchmarks.make_gguf import add_keys, tokenizer_keys

# Where a block's f16 factors lie.
_FACTORS = {
    **dict.fromkeys(("Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "IQ4_XS", "IQ3_S", "IQ3_XXS"), (0,)),
    **dict.fromkeys(("IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S"), (0,)),
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2)),
    "Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,),
}  # fmt: skip
TYPES = (*_FACTORS, "IQ1_M", "MXFP4", "NVFP4")
FIRST_WORD = 4096  # the tokens from here on are words of plain ASCII, and only they can win

_WIDTH, _EXPERT_WIDTH = 2048, 512
_DISTINCT_BLOCKS = 1 << 14
_KEYS = {
    "context_length": 262144, "embedding_length": _WIDTH, "full_attention_interval": 4,
    "attention.head_count": 16, "attention.head_count_kv": 2, "attention.key_length": 256,
    "attention.value_length": 256, "attention.layer_norm_rms_epsilon": 1e-6, "rope.dimension_count": 64,
    "rope.freq_base": 1e7, "rope.dimension_sections": [11, 11, 10, 0], "ssm.conv_kernel": 4, "ssm.state_size": 128,
    "ssm.group_count": 16, "ssm.time_step_rank": 32, "ssm.inner_size": 4096, "expert_used_count": 8,
    "expert_feed_forward_length": _EXPERT_WIDTH, "expert_shared_feed_forward_length": _EXPERT_WIDTH,
}  # fmt: skip
_ATTENTION = {
    "attn_q.weight": (8192, _WIDTH), "attn_k.weight": (512, _WIDTH), "attn_v.weight": (512, _WIDTH),
    "attn_output.weight": (_WIDTH, 4096), "attn_q_norm.weight": (256,), "attn_k_norm.weight": (256,),
}  # fmt: skip
_DELTA = {
    "attn_qkv.weight": (8192, _WIDTH), "attn_gate.weight": (4096, _WIDTH), "ssm_alpha.weight": (32, _WIDTH),
    "ssm_beta.weight": (32, _WIDTH), "ssm_conv1d.weight": (8192, 4), "ssm_a": (32,), "ssm_dt.bias": (32,),
    "ssm_norm.weight": (128,), "ssm_out.weight": (_WIDTH, 4096),
}  # fmt: skip


@dataclass(frozen=True)
class Recipe:
    """The file's types and sizes."""

    expert_types: tuple[str, str, str]  # of gate, up and down
    other_type: str
    layers: int = 40
    experts: int = 256
    vocab_size: int = 248320

    @property
    def size_bytes(self) -> int:
        return sum(_size_bytes(kind, shape) for _, kind, shape in self.tensors())

    def tensors(self) -> Iterator[tuple[str, str, tuple[int, ...]]]:
        """Each one's name, type and shape."""
        for name in ("token_embd.weight", "output.weight"):
            yield name, self.other_type, (self.vocab_size, _WIDTH)
        yield "output_norm.weight", "F32", (_WIDTH,)
        shapes = (_EXPERT_WIDTH, _WIDTH), (_EXPERT_WIDTH, _WIDTH), (_WIDTH, _EXPERT_WIDTH)
        for layer in range(self.layers):
            for name, shape in (_ATTENTION if layer % 4 == 3 else _DELTA).items():
                yield f"blk.{layer}.{name}", "F32" if len(shape) == 1 or "conv1d" in name else self.other_type, shape
            for name in ("attn_norm", "post_attention_norm", "ffn_gate_inp_shexp"):
                yield f"blk.{layer}.{name}.weight", "F32", (_WIDTH,)
            yield f"blk.{layer}.ffn_gate_inp.weight", "F32", (self.experts, _WIDTH)
            for name, kind, shape in zip(("gate", "up", "down"), self.expert_types, shapes, strict=True):
                yield f"blk.{layer}.ffn_{name}_exps.weight", kind, (self.experts, *shape)
                yield f"blk.{layer}.ffn_{name}_shexp.weight", self.other_type, shape


def write(file: Path, recipe: Recipe) -> None:
    """It holds one tensor at a time."""
    rng, out = np.random.default_rng(0), gguf.GGUFWriter(file, "qwen35moe")
    keys = _KEYS | {"block_count": recipe.layers, "expert_count": recipe.experts}
    add_keys(out, {f"qwen35moe.{key}": value for key, value in keys.items()} | _tokenizer_keys(recipe.vocab_size))
    for name, kind, shape in recipe.tensors():
        out.add_tensor_info(name, shape, np.dtype(np.float32), _size_bytes(kind, shape), GGMLQuantizationType[kind])
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_ti_data_to_file()
    for name, kind, shape in recipe.tensors():
        out.write_tensor_data(_floats(rng, name, shape) if kind == "F32" else _matrix(rng, name, kind, shape))
    out.close()


def random_matrix(rng: np.random.Generator, kind: str, shape: tuple[int, ...], deviation: float) -> np.ndarray:
    """Each row's bytes."""
    blocks = random_blocks(kind, deviation)
    chosen = rng.integers(0, len(blocks), _size_bytes(kind, shape) // blocks.shape[1], np.uint16)
    return blocks.take(chosen, axis=0).reshape(*shape[:-1], -1)


@cache
def random_blocks(kind: str, deviation: float) -> np.ndarray:
    """Valid blocks, [count, bytes], whose values have a mean of 0 and about this standard deviation."""
    stored_type, rng = GGMLQuantizationType[kind], np.random.default_rng(1)
    blocks = rng.integers(0, 256, (_DISTINCT_BLOCKS, GGML_QUANT_SIZES[stored_type][1]), np.uint8)
    _set_scale(blocks, kind, 1)
    _set_scale(blocks, kind, deviation / float(gguf.dequantize(blocks[:256], stored_type).std()))
    return blocks


def _set_scale(blocks: np.ndarray, kind: str, scale: float) -> None:
    factors = np.resize([scale, -scale], (len(blocks), 1)).astype("<f2")
    if kind == "MXFP4":  # a power of two
        blocks[:, 0] = 127 + round(math.log2(scale))
    elif kind == "NVFP4":  # four floats of 4 exponent bits and 3 more
        blocks[:, :4] = max(1, round(scale * 512 if scale < 2**-6 else 8 * (math.log2(scale) + 7)))
    elif kind == "IQ1_M":  # an f16 that is spread over the top nibbles of four words
        nibbles = (factors.view("<u2") >> np.arange(0, 16, 4)) & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
    else:
        for at in _FACTORS[kind]:
            blocks[:, at : at + 2] = factors.view(np.uint8)


def _matrix(rng: np.random.Generator, name: str, kind: str, shape: tuple[int, ...]) -> np.ndarray:
    # The layers add little to a token's embedding. Were they to drown it, all tokens would choose the same experts.
    adds_to_embedding = any(part in name for part in ("attn_output", "ssm_out", "ffn_down"))
    deviation = 1.0 if name == "token_embd.weight" else shape[-1] ** -0.5 * (0.2 if adds_to_embedding else 1)
    rows = random_matrix(rng, kind, shape, deviation)
    if name == "output.weight":
        rows[:FIRST_WORD] = 0
    return rows


def _floats(rng: np.random.Generator, name: str, shape: tuple[int, ...]) -> np.ndarray:
    if "norm" in name or name.endswith("ssm_a"):
        return np.full(shape, 1 if "norm" in name else -0.5, np.float32)
    return rng.standard_normal(shape, np.float32) * np.float32(shape[-1] ** -0.5)


def _tokenizer_keys(vocab_size: int) -> dict[str, object]:
    keys = tokenizer_keys(ROOT / "tests/fixtures/qwen35-tiny", FIRST_WORD)
    keys["tokenizer.ggml.tokens"] += [f"Ġw{token}" for token in range(FIRST_WORD, vocab_size)]
    keys["tokenizer.ggml.token_type"] += [int(gguf.TokenType.NORMAL)] * (vocab_size - FIRST_WORD)
    return keys


def _size_bytes(kind: str, shape: tuple[int, ...]) -> int:
    block_values, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[kind]]
    return math.prod(shape) // block_values * block_bytes
