"""Qwen3's GGUF mapping."""

from typing import Any

from outrider.checkpoints import Metadata, Views
from outrider.models.layers.gguf import map_mlps, map_transformer


def map_qwen3(meta: Metadata, views: Views) -> dict[str, Any]:
    return map_transformer(meta, views, qk_norm=True) | map_mlps(meta, views) | {"model_type": "qwen3"}
