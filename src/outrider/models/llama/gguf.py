"""Llama's GGUF mapping."""

from typing import Any

from outrider.checkpoints import Metadata, Views
from outrider.models.layers.gguf import map_mlps, map_transformer


def map_llama(meta: Metadata, views: Views) -> dict[str, Any]:
    bias, mlp_bias = views.is_stored("blk.0.attn_output.bias"), views.is_stored("blk.0.ffn_up.bias")
    config = map_transformer(meta, views, qkv_bias=bias, output_bias=bias, interleaved_rope=True)
    config |= map_mlps(meta, views, bias=mlp_bias)
    return config | {"model_type": "llama", "attention_bias": bias, "mlp_bias": mlp_bias}
