"""The GGUF mapping of Qwen3.5's vision tower, as llama.cpp and Ollama each write it."""

from typing import Any

import numpy as np

from outrider.checkpoints import Metadata, Views
from outrider.checkpoints.gguf.views import JoinedView
from outrider.models.layers.tower import CHANNELS
from outrider.models.layers.tower_gguf import (
    PATCH_WEIGHT,
    POSITION_TABLE,
    read_colour_settings,
    read_tower_sizes,
    rename_with_biases,
)
from outrider.models.qwen35.tower import VISUAL

_PREFIX = f"{VISUAL.path}."
_PATCHES, _POSITIONS = f"{_PREFIX}patch_embed.proj", f"{_PREFIX}pos_embed.weight"
# From the checkpoint's names to llama.cpp's. Ollama keeps the checkpoint's.
_LAYER = {"norm1": "ln1", "norm2": "ln2", "mlp.linear_fc1": "ffn_up", "mlp.linear_fc2": "ffn_down"}
_MERGER = {"merger.norm": "v.post_ln", "merger.linear_fc1": "mm.0", "merger.linear_fc2": "mm.2"}
_FRAMES = 2


def map_tower(meta: Metadata, views: Views) -> dict[str, Any]:
    config, is_ollamas = read_tower_sizes(meta), views.is_stored("v.patch_embed.weight")
    is_separate = views.is_stored("v.blk.0.attn_q.weight")
    layer = {name: name for name in _LAYER} if is_ollamas else _LAYER
    attention = {f"attn.{name}": f"attn_{name}" for name in ("qkv" if is_separate else ["qkv"])}
    for index in range(config["num_hidden_layers"]):
        names = layer | attention | {"attn.proj": "attn_out"}
        rename_with_biases(views, f"{_PREFIX}blocks.{index}.", f"v.blk.{index}.", names)
    rename_with_biases(views, _PREFIX, "", {name: f"v.{name}" for name in _MERGER} if is_ollamas else _MERGER)
    _add_patches(views, config["hidden_size"], config["patch_size"] ** 2, is_ollamas=is_ollamas)
    views[_POSITIONS] = views.take("v.pos_embed.weight" if is_ollamas else POSITION_TABLE)
    config |= {
        "intermediate_size": views[f"{_PREFIX}blocks.0.mlp.linear_fc1.weight"].shape[0],
        "num_position_embeddings": views[_POSITIONS].shape[0],
        "spatial_merge_size": meta.count("spatial_merge_size", 2),
        "separate_projections": is_separate,
    }
    limits = {
        "min_pixels": meta.get("image_min_pixels", meta.get("shortest_edge")),
        "max_pixels": meta.get("image_max_pixels", meta.get("longest_edge")),
    }
    return {"vision_config": config, "image_processor": read_colour_settings(meta) | limits}


def _add_patches(views: Views, width: int, area: int, *, is_ollamas: bool) -> None:
    shape = (width, CHANNELS * _FRAMES * area)
    if is_ollamas:
        views[f"{_PATCHES}.weight"] = views.take("v.patch_embed.weight").reshape(*shape)
    else:  # a tensor for each frame
        frames = tuple(views.take(name).reshape(width, CHANNELS, area) for name in (PATCH_WEIGHT, f"{PATCH_WEIGHT}.1"))
        views[f"{_PATCHES}.weight"] = JoinedView(frames, shape, lambda *parts: np.stack(parts, axis=2))
    views[f"{_PATCHES}.bias"] = views.take("v.patch_embed.bias" if is_ollamas else "v.patch_embd.bias")
