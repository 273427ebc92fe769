"""Qwen3-MoE's GGUF mapping. As in llama.cpp, every layer has experts, and the chosen ones' weights sum to 1."""

from typing import Any

from outrider.checkpoints import Metadata, Views
from outrider.models.layers.gguf import layer_prefixes, map_softmax_moes, map_transformer


def map_qwen3_moe(meta: Metadata, views: Views) -> dict[str, Any]:
    meta.require("expert_weights_norm", True)
    # The converter copies these widths from the config, though the model has no such blocks.
    meta.get("feed_forward_length")
    meta.get("expert_shared_feed_forward_length")
    config = map_transformer(meta, views, qk_norm=True) | map_softmax_moes(meta, views, layer_prefixes(meta))
    return {"norm_topk_prob": True} | config | {"model_type": "qwen3_moe"}
