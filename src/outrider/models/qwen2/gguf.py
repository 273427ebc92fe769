"""Qwen2's GGUF mapping."""

from typing import Any

from outrider.checkpoints import Metadata, Views
from outrider.models.layers.gguf import map_mlps, map_transformer


def map_qwen2(meta: Metadata, views: Views) -> dict[str, Any]:
    return map_transformer(meta, views, qkv_bias=True) | map_mlps(meta, views) | {"model_type": "qwen2"}
