"""The GGUF mapping of SmolVLM's vision tower."""

from typing import Any

from outrider.checkpoints import Metadata, Views
from outrider.models.layers.tower import CHANNELS
from outrider.models.layers.tower_gguf import (
    PATCH_WEIGHT,
    POSITION_TABLE,
    read_colour_settings,
    read_tower_sizes,
    rename_with_biases,
)
from outrider.models.llama.tower import PROJECTION, VISION

_LAYER = {
    "layer_norm1": "ln1",
    "layer_norm2": "ln2",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.out_proj": "attn_out",
}


def map_tower(meta: Metadata, views: Views) -> dict[str, Any]:
    config, prefix = read_tower_sizes(meta), f"{VISION.path}."
    width, size = config["hidden_size"], config["patch_size"]
    up, down = "ffn_up", "ffn_down"
    if views.take("v.blk.0.ffn_down.weight").shape[0] != width:  # the first files have the two names swapped
        up, down = down, up
    for index in range(config["num_hidden_layers"]):
        names = _LAYER | {"mlp.fc1": up, "mlp.fc2": down}
        rename_with_biases(views, f"{prefix}encoder.layers.{index}.", f"v.blk.{index}.", names)
    rename_with_biases(views, prefix, "v.", {"post_layernorm": "post_ln", "embeddings.patch_embedding": "patch_embd"})
    views[f"{prefix}embeddings.patch_embedding.weight"] = views.take(PATCH_WEIGHT).reshape(width, CHANNELS * size**2)
    views[f"{prefix}embeddings.position_embedding.weight"] = views.take(POSITION_TABLE)
    views[f"{PROJECTION.path}.weight"] = views.take("mm.model.fc.weight")
    config |= {
        "image_size": meta.count("image_size"),
        "intermediate_size": views.take(f"v.blk.0.{up}.weight").shape[0],
        "layer_norm_eps": meta.number("attention.layer_norm_epsilon", 1e-6),
    }
    return {
        "vision_config": config,
        "scale_factor": meta.count("projector.scale_factor", 2),
        "image_processor": read_colour_settings(meta) | {"size": {"longest_edge": meta.get("preproc_image_size")}},
    }
