"""The GGUF mappings of Qwen3.5 and Qwen3-Next, with their MTP heads, in llama.cpp's layout and in Ollama's."""

from collections.abc import Callable
from typing import Any

from outrider.checkpoints import Metadata, Views
from outrider.models.layers.gated_delta import DeltaSizes
from outrider.models.layers.gated_delta_gguf import (
    add_grouped_delta,
    add_tiled_delta,
    delta_settings,
    read_delta,
    read_recurrent_layers,
)
from outrider.models.layers.gguf import (
    MLP,
    QK_NORMS,
    add_attention,
    add_one_plus_norms,
    layer_prefixes,
    map_attention_settings,
    map_decoder,
    map_moes_with_shared_expert,
)

_LAYER_NORMS = {"input_layernorm": "attn_norm", "post_attention_layernorm": "post_attention_norm"}
_HEAD_NORMS = {"pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm", "norm": "shared_head_norm"}
_ROPE_SECTIONS = ("rope.dimension_sections", "rope.mrope_", "mrope_sections")  # Ollama repeats the first
_VISION_KEYS, _VISION_TENSORS = ("vision", "image_token_id"), ("v.", "mm.")  # Ollama keeps the tower in the same file


_AddDelta = Callable[[Views, str, str, DeltaSizes], None]


def map_dense(meta: Metadata, views: Views) -> dict[str, Any]:
    config, layers = _map_hybrid(meta, views, add_tiled_delta)
    for layer, block in layers:
        views.rename(f"{layer}mlp.", block, MLP)
    return config | {"model_type": "qwen3_5_text", "intermediate_size": meta.count("feed_forward_length")}


def map_moe(meta: Metadata, views: Views) -> dict[str, Any]:
    if views.is_stored("blk.0.ssm_ba.weight"):  # Ollama gives Qwen3-Next this architecture's name
        return map_next(meta, views)
    return _map_with_experts(meta, views, add_tiled_delta) | {"model_type": "qwen3_5_moe_text"}


def map_next(meta: Metadata, views: Views) -> dict[str, Any]:
    # The checkpoint's one matrix for q, k, v and z is two in the file, which may be of two types.
    config = _map_with_experts(meta, views, add_grouped_delta)
    return config | {"model_type": "qwen3_next", "separate_projections": True}


def _map_with_experts(meta: Metadata, views: Views, add_delta: _AddDelta) -> dict[str, Any]:
    config, layers = _map_hybrid(meta, views, add_delta)
    return config | map_moes_with_shared_expert(meta, views, layers)


def _map_hybrid(meta: Metadata, views: Views, add_delta: _AddDelta) -> tuple[dict[str, Any], list[tuple[str, str]]]:
    """Maps all but the feed-forward blocks. Returns the config and the layers' prefixes, the MTP head's included."""
    config = map_decoder(meta, views)
    config |= map_attention_settings(meta, views, config, partial=True)
    if sections := meta.get(_ROPE_SECTIONS[0]):
        config["rope_parameters"] = config["rope_parameters"] | {"mrope_section": sections}
    meta.ignore(*_ROPE_SECTIONS, *_VISION_KEYS)
    views.ignore(*_VISION_TENSORS)
    meta.require("ssm.v_head_reordered", add_delta is add_tiled_delta)
    blocks = config["num_hidden_layers"]
    num_heads = meta.count("nextn_predict_layers", 0, least=0, most=min(1, blocks - 1))
    layers = blocks - num_heads
    is_delta, delta = read_recurrent_layers(meta, blocks, layers), read_delta(meta)
    dim = config["head_dim"]
    sizes = (2 * config["num_attention_heads"] * dim, config["num_key_value_heads"] * dim)

    add_one_plus_norms(views, "model.", "", {"norm": "output_norm"})
    prefixes = layer_prefixes(meta)[:layers]
    if head := _add_head_ends(views, f"blk.{layers}." if num_heads else None):
        prefixes.append(("mtp.layers.0.", head))
    for index, (layer, block) in enumerate(prefixes):
        add_one_plus_norms(views, layer, block, _LAYER_NORMS)
        if index < layers and is_delta[index]:
            add_delta(views, f"{layer}linear_attn.", block, delta)
        else:
            add_attention(views, f"{layer}self_attn.", block, sizes)
            add_one_plus_norms(views, f"{layer}self_attn.", block, QK_NORMS)
    config |= delta_settings(delta, is_delta) | {"num_hidden_layers": layers, "mtp_num_hidden_layers": int(bool(head))}
    return config, prefixes


def _add_head_ends(views: Views, block: str | None) -> str | None:
    """Adds what comes before and after the MTP head's layer. Returns that layer's prefix, if the file has a head."""
    if block and views.is_stored(f"{block}nextn.eh_proj.weight"):
        views.rename("mtp.", f"{block}nextn.", {"fc": "eh_proj"})
        add_one_plus_norms(views, "mtp.", f"{block}nextn.", _HEAD_NORMS)
        views.ignore("mtp.")  # the head that `ollama create` replaced with this one
        return block
    if views.is_stored("mtp.fc.weight"):  # Ollama leaves these as the checkpoint has them, the norms with no 1 added
        views.rename("mtp.", "mtp.", {name: name for name in ("fc", *_HEAD_NORMS)})
        return "mtp.layers.0."
    return None
