"""The GGUF mapping of Gemma 4's vision tower, which llama.cpp and Ollama write alike."""

from typing import Any

from outrider.checkpoints import Metadata, Views
from outrider.checkpoints.gguf.views import JoinedView
from outrider.models.gemma4.tower import BOUNDS, PROJECTION, VISION
from outrider.models.layers.tower import CHANNELS
from outrider.models.layers.tower_gguf import PATCH_WEIGHT, POSITION_TABLE, read_tower_sizes

_PREFIX = f"{VISION.path}."
_NORMS = {
    "input_layernorm": "ln1",
    "post_attention_layernorm": "attn_post_norm",
    "pre_feedforward_layernorm": "ln2",
    "post_feedforward_layernorm": "ffn_post_norm",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
}
_PROJECTIONS = {
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_out",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


def map_tower(meta: Metadata, views: Views) -> dict[str, Any]:
    config, is_clipped = read_tower_sizes(meta), views.is_stored("v.blk.0.attn_q.input_min")
    for index in range(config["num_hidden_layers"]):
        layer, block = f"{_PREFIX}encoder.layers.{index}.", f"v.blk.{index}."
        views.rename(layer, block, _NORMS)
        views.rename(layer, block, {f"{name}.linear": stored for name, stored in _PROJECTIONS.items()})
        for bound in BOUNDS * is_clipped:
            views.rename(layer, block, _PROJECTIONS, f".{bound}")
    if is_clipped:
        views.ignore("v.clamp_data")  # Ollama's copy of the bounds
    if is_standardised := views.is_stored("v.std_bias"):
        views.rename(_PREFIX, "v.", {name: name for name in ("std_bias", "std_scale")}, "")
    views[f"{PROJECTION.path}.weight"] = views.take("mm.input_projection.weight")
    head_dim = views.take("v.blk.0.attn_q_norm.weight").shape[0]
    config |= {
        "head_dim": head_dim,
        "num_key_value_heads": views.take("v.blk.0.attn_k.weight").shape[0] // head_dim,
        "intermediate_size": meta.count("feed_forward_length"),
        "rms_norm_eps": meta.number("attention.layer_norm_epsilon", 1e-6),
        "pooling_kernel_size": meta.count("projector.scale_factor", 3),
        "position_embedding_size": _add_embedder(views, config["hidden_size"], config["patch_size"] ** 2),
        "use_clipped_linears": is_clipped,
        "standardize": is_standardised,
    }
    return {"vision_config": config}


def _add_embedder(views: Views, width: int, area: int) -> int:
    """Returns the count of positions on each axis."""
    by_channel = views.take(PATCH_WEIGHT).reshape(width, CHANNELS, area)
    by_pixel = JoinedView((by_channel,), (width, area * CHANNELS), lambda rows: rows.swapaxes(1, 2))
    views[f"{_PREFIX}patch_embedder.input_proj.weight"] = by_pixel
    table = views.take(POSITION_TABLE)
    rows = table.shape[min(1, len(table.shape) - 1)]
    views[f"{_PREFIX}patch_embedder.position_embedding_table"] = table.reshape(2 * rows, width)
    return rows
