"""The architectures with attention in every layer."""

from collections.abc import Iterator
from typing import Any

from outrider.checkpoints.gguf.decoder import MLP, add_attention, read_attention, read_decoder
from outrider.checkpoints.gguf.metadata import Metadata
from outrider.checkpoints.gguf.views import Views, swapped


def llama(meta: Metadata, views: Views) -> dict[str, Any]:
    bias, mlp_bias = _has_qkv_bias(views), "blk.0.ffn_up.bias" in views
    config = _read_dense(meta, views, qkv_bias=bias)
    halves = swapped(2, config["head_dim"] // 2 or 1)  # ggml turns neighbours, and the checkpoint a head's halves
    for layer, block in _layers(config):
        for name in ("q_proj.weight", "k_proj.weight", *(("q_proj.bias", "k_proj.bias") if bias else ())):
            views[f"{layer}self_attn.{name}"] = views.by_name[f"{layer}self_attn.{name}"].pick(halves)
        if bias:
            views.rename(layer, block, {"self_attn.o_proj": "attn_output"}, ".bias")
        if mlp_bias:
            views.rename(f"{layer}mlp.", block, MLP, ".bias")
    return config | {"model_type": "llama", "attention_bias": bias, "mlp_bias": mlp_bias}


def _read_dense(meta: Metadata, views: Views, *, qkv_bias: bool) -> dict[str, Any]:
    meta.require("expert_count", 0)
    meta.require("expert_used_count", 0)
    config = read_decoder(meta, views)
    config |= read_attention(meta, views, config) | {"intermediate_size": meta.count("feed_forward_length")}
    sizes = (config["num_attention_heads"] * config["head_dim"], config["num_key_value_heads"] * config["head_dim"])
    for layer, block in _layers(config):
        views.rename(layer, block, {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"})
        views.rename(f"{layer}mlp.", block, MLP)
        add_attention(views, f"{layer}self_attn.", block, sizes, bias=qkv_bias)
    return config


def _has_qkv_bias(views: Views) -> bool:
    return "blk.0.attn_q.bias" in views or "blk.0.attn_qkv.bias" in views


def _layers(config: dict[str, Any]) -> Iterator[tuple[str, str]]:
    return ((f"model.layers.{index}.", f"blk.{index}.") for index in range(config["num_hidden_layers"]))
