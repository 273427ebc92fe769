"""The architectures with attention in every layer."""

from typing import Any

from outrider.checkpoints.gguf.decoder import (
    LAYER_NORMS,
    MLP,
    QK_NORMS,
    add_attention,
    layer_prefixes,
    read_attention,
    read_decoder,
)
from outrider.checkpoints.gguf.metadata import Metadata
from outrider.checkpoints.gguf.views import Views, swapped


def llama(meta: Metadata, views: Views) -> dict[str, Any]:
    bias, mlp_bias = views.is_stored("blk.0.attn_output.bias"), views.is_stored("blk.0.ffn_up.bias")
    config = _read_dense(meta, views, qkv_bias=bias, turns_neighbours=True)
    for layer, block in layer_prefixes(config["num_hidden_layers"]):
        if bias:
            views.rename(layer, block, {"self_attn.o_proj": "attn_output"}, ".bias")
        if mlp_bias:
            views.rename(f"{layer}mlp.", block, MLP, ".bias")
    return config | {"model_type": "llama", "attention_bias": bias, "mlp_bias": mlp_bias}


def qwen2(meta: Metadata, views: Views) -> dict[str, Any]:
    return _read_dense(meta, views, qkv_bias=True) | {"model_type": "qwen2"}


def qwen3(meta: Metadata, views: Views) -> dict[str, Any]:
    config = _read_dense(meta, views, qkv_bias=False)
    for layer, block in layer_prefixes(config["num_hidden_layers"]):
        views.rename(f"{layer}self_attn.", block, QK_NORMS)
    return config | {"model_type": "qwen3"}


def _read_dense(meta: Metadata, views: Views, *, qkv_bias: bool, turns_neighbours: bool = False) -> dict[str, Any]:
    """A checkpoint's RoPE pairs the two halves of a head. For Llama, the converter makes neighbours of each pair."""
    meta.require("expert_count", 0)
    meta.require("expert_used_count", 0)
    config = read_decoder(meta, views)
    config |= read_attention(meta, views, config) | {"intermediate_size": meta.count("feed_forward_length")}
    dim = config["head_dim"]
    sizes = (config["num_attention_heads"] * dim, config["num_key_value_heads"] * dim)
    order = swapped(2, dim // 2) if turns_neighbours else swapped(1, 1)
    for layer, block in layer_prefixes(config["num_hidden_layers"]):
        views.rename(layer, block, LAYER_NORMS)
        views.rename(f"{layer}mlp.", block, MLP)
        add_attention(views, f"{layer}self_attn.", block, sizes, bias=qkv_bias, order=order)
    return config
