"""A small hybrid with experts and an MTP head, as a GGUF file whose tensors have many types."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

from outrider.doctor.random_data import F16_FIELDS, Generator, Shape, as_generator, draw_blocks

_Tensors = dict[str, tuple[str, Shape | int]]

WIDTH, VOCAB = 256, 301
_COUNTS = {
    "block_count": 3, "nextn_predict_layers": 1, "full_attention_interval": 2, "context_length": 128,
    "embedding_length": WIDTH, "attention.head_count": 4, "attention.head_count_kv": 2,
    "ssm.group_count": 2, "ssm.time_step_rank": 4, "ssm.inner_size": WIDTH, "ssm.state_size": 32, "ssm.conv_kernel": 4,
    "expert_feed_forward_length": WIDTH, "expert_shared_feed_forward_length": 96,
    "expert_count": 3, "expert_used_count": 3,  # all, so that rounding cannot change a route
}  # fmt: skip
# A type, and a shape or just the rows. The value heads of ssm_out are out of order, and narrower than its superblocks.
_MLP: _Tensors = {
    "attn_norm": ("F32", (WIDTH,)), "post_attention_norm": ("F32", (WIDTH,)),
    "ffn_gate_inp": ("F32", 3), "ffn_gate_inp_shexp": ("F32", 1), "ffn_gate_exps": ("Q4_K", (3, WIDTH, WIDTH)),
    "ffn_up_exps": ("Q5_K", (3, WIDTH, WIDTH)), "ffn_down_exps": ("Q6_K", (3, WIDTH, WIDTH)),
    "ffn_gate_shexp": ("Q6_K", 96), "ffn_up_shexp": ("Q4_K", 96), "ffn_down_shexp": ("Q5_0", (WIDTH, 96)),
}  # fmt: skip
_DELTA: _Tensors = {
    "attn_qkv": ("Q5_K", 384), "attn_gate": ("Q4_0", WIDTH), "ssm_out": ("Q4_K", WIDTH), "ssm_beta": ("F32", 4),
    "ssm_alpha": ("F16", 4), "ssm_conv1d": ("F32", (384, 4)), "ssm_norm": ("F32", (64,)),
}  # fmt: skip
_ATTENTION: _Tensors = {
    "attn_q": ("Q5_0", 512), "attn_k": ("Q8_0", 128), "attn_v": ("Q4_1", 128), "attn_output": ("BF16", WIDTH),
    "attn_q_norm": ("F32", (64,)), "attn_k_norm": ("F32", (64,)),
}  # fmt: skip
_HEAD: _Tensors = {
    "nextn.eh_proj": ("Q8_0", (WIDTH, 2 * WIDTH)),
    **{f"nextn.{name}": ("F32", (WIDTH,)) for name in ("enorm", "hnorm", "shared_head_norm")},
}
# The same tensors in the types whose bits are kept as they are. Those with small blocks stand for narrow tensors.
CODED = {
    "ffn_gate_exps": "IQ2_XS", "ffn_up_exps": "IQ3_S", "ffn_down_exps": "MXFP4", "ffn_gate_shexp": "IQ1_M",
    "ffn_up_shexp": "IQ1_S", "ffn_down_shexp": "IQ4_NL", "attn_qkv": "Q3_K", "attn_gate": "IQ2_S", "ssm_out": "IQ4_XS",
    "attn_q": "IQ3_XXS", "attn_k": "Q5_1", "attn_output": "NVFP4", "eh_proj": "IQ2_XXS", "token_embd": "Q2_K",
}  # fmt: skip


def write_hybrid(
    path: Path, *, is_quantised: bool = True, types: Mapping[str, str] | None = None, seed: int | Generator = 0
) -> Path:
    rng, out = as_generator(seed), gguf.GGUFWriter(path, "qwen35moe")
    for key, count in _COUNTS.items():
        out.add_uint32(f"qwen35moe.{key}", count)
    out.add_layer_norm_rms_eps(1e-6)
    tensors: _Tensors = {"token_embd": ("Q6_K", VOCAB), "output_norm": ("F32", (WIDTH,))}
    for index, layer in enumerate([_MLP | _DELTA, _MLP | _ATTENTION, _MLP | _ATTENTION | _HEAD]):
        tensors |= {f"blk.{index}.{name}": form for name, form in layer.items()}
    for name, (usual, rows) in tensors.items():
        kind = (types or {}).get(name.split(".")[-1], usual)
        shape = rows if isinstance(rows, tuple) else (rows, WIDTH)
        stored_type = GGMLQuantizationType[kind if is_quantised or kind == "F32" else "F16"]
        data: NDArray[Any]
        if stored_type.name in F16_FIELDS:
            data = draw_blocks(rng, kind, shape)
        else:
            values = rng.normal(len(shape) == 1, 1 / math.sqrt(shape[-1]), shape).astype(np.float32)
            data = gguf.quantize(values, stored_type)
        out.add_tensor(f"{name}.weight", data, raw_dtype=stored_type)
    out.add_tensor("blk.0.ssm_a", np.array([-0.1, -0.2, -0.3, -0.4], np.float32))
    out.add_tensor("blk.0.ssm_dt.bias", np.array([0.1, 0.2, 0.3, 0.4], np.float32))
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return path
