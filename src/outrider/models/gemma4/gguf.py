"""Gemma 4's GGUF mapping."""

from typing import Any

from outrider.checkpoints import Metadata, Views
from outrider.models.layers.decoder import ATTENTION
from outrider.models.layers.gguf import (
    MLP,
    SANDWICH_NORMS,
    add_attention,
    add_stacked_experts,
    layer_prefixes,
    map_decoder,
)
from outrider.models.layers.windows import SLIDING
from outrider.models.layers.windows_gguf import map_layer_ropes, map_windows

_TABLES = {
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
}
_LAYER_INPUT = {
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
}
_MOE = {
    "router.proj": "ffn_gate_inp",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
}


def map_gemma4(meta: Metadata, views: Views) -> dict[str, Any]:
    config = map_decoder(meta, views) | map_windows(meta)
    meta.ignore("vision.", "audio.")  # Ollama keeps the towers in the same file
    views.ignore("v.", "a.", "mm.", "model.vision_tower.")
    layers = config["num_hidden_layers"]
    if config["layer_types"][-1] != ATTENTION:
        raise meta.bad("attention.sliding_window_pattern", "false for the last layer")
    shared = meta.count("attention.shared_kv_layers", 0, least=0, most=layers - 1)
    for layer, block in layer_prefixes(meta):
        views.rename(layer, block, SANDWICH_NORMS)
        views.rename(f"{layer}mlp.", block, MLP)
        views[f"{layer}layer_scalar"] = views.take(f"{block}layer_output_scale.weight")
    widths = meta.per_layer("feed_forward_length", layers)
    config |= _map_attention(meta, views, config, layers - shared) | _map_layer_inputs(meta, views)
    config |= _map_experts(meta, views)
    return config | {
        "model_type": "gemma4_text",
        # No file says it. The published models have either this or an embedding for each layer.
        "use_bidirectional_attention": None if config["hidden_size_per_layer_input"] else "vision",
        "num_kv_shared_layers": shared,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "final_logit_softcapping": meta.get("final_logit_softcapping") or None,
    }


def _map_attention(meta: Metadata, views: Views, config: dict[str, Any], first_shared: int) -> dict[str, Any]:
    kinds, dims = config["layer_types"], {ATTENTION: _read_head_dim(meta, ""), SLIDING: _read_head_dim(meta, "_swa")}
    kv_heads = meta.per_layer("attention.head_count_kv", len(kinds))
    k_is_v = not any(views.is_stored(f"blk.{kinds.index(ATTENTION)}.attn_{name}.weight") for name in ("v", "qkv"))
    for index, (layer, block) in enumerate(layer_prefixes(meta)):
        module, dim = f"{layer}self_attn.", dims[kinds[index]]
        views.rename(module, block, {"q_norm": "attn_q_norm"})
        if index >= first_shared:
            views.rename(module, block, {"q_proj": "attn_q", "o_proj": "attn_output"})
            views.ignore(f"{block}attn_k.", f"{block}attn_k_norm.", f"{block}attn_v.")  # published, and never used
            continue
        views.rename(module, block, {"k_norm": "attn_k_norm"})
        if k_is_v and kinds[index] == ATTENTION:
            views.rename(module, block, {"q_proj": "attn_q", "k_proj": "attn_k", "o_proj": "attn_output"})
        else:
            add_attention(views, module, block, (config["num_attention_heads"] * dim, kv_heads[index] * dim))
    sizes = [
        {"head_dim": dims[kind], "num_key_value_heads": heads} for kind, heads in zip(kinds, kv_heads, strict=True)
    ]
    return map_layer_ropes(meta, views, dims[ATTENTION]) | {
        "num_key_value_heads": kv_heads[0],
        "attention_k_eq_v": k_is_v,
        "per_layer_config": {str(index): size for index, size in enumerate(sizes)},
    }


def _read_head_dim(meta: Metadata, suffix: str) -> int:
    dim = meta.count(f"attention.key_length{suffix}", most=4096)
    meta.require(f"attention.value_length{suffix}", dim)
    meta.require(f"rope.dimension_count{suffix}", dim)
    return dim


def _map_layer_inputs(meta: Metadata, views: Views) -> dict[str, Any]:
    width = meta.count("embedding_length_per_layer_input", 0, least=0)
    if not width:
        return {"hidden_size_per_layer_input": 0}
    views.rename("model.", "", _TABLES)
    for layer, block in layer_prefixes(meta):
        views.rename(layer, block, _LAYER_INPUT)
    rows = views.take("per_layer_token_embd.weight").shape[0]
    return {"hidden_size_per_layer_input": width, "vocab_size_per_layer_input": rows}


def _map_experts(meta: Metadata, views: Views) -> dict[str, Any]:
    if not views.is_stored("blk.0.ffn_gate_inp.weight"):
        meta.ignore("expert_")  # the converter copies them from any config that has them
        return {}
    count, width = meta.count("expert_count"), meta.count("expert_feed_forward_length")
    for layer, block in layer_prefixes(meta):
        views.rename(layer, block, _MOE)
        add_stacked_experts(views, layer, block, tuple(MLP), (count, width, meta.count("embedding_length")))
        views[f"{layer}router.scale"] = views.take(f"{block}ffn_gate_inp.scale")
        scales, ollamas = f"{block}ffn_down_exps.scale", f"{block}ffn_gate_inp.per_expert_scale"
        views[f"{layer}router.per_expert_scale"] = views.take(ollamas if views.is_stored(ollamas) else scales)
    top_k = meta.count("expert_used_count", most=count)
    return {"enable_moe_block": True, "num_experts": count, "top_k_experts": top_k, "moe_intermediate_size": width}
