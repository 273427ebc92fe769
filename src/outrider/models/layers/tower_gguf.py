"""What the GGUF files of all vision towers have in common."""

from collections.abc import Mapping
from typing import Any

from outrider.checkpoints import Metadata, Views

PATCH_WEIGHT, POSITION_TABLE = "v.patch_embd.weight", "v.position_embd.weight"


def read_tower_sizes(meta: Metadata) -> dict[str, Any]:
    """The sizes in a vision_config."""
    return {
        "hidden_size": meta.count("embedding_length"),
        "num_hidden_layers": meta.count("block_count", most=1024),
        "num_attention_heads": meta.count("attention.head_count"),
        "patch_size": meta.count("patch_size"),
    }


def read_colour_settings(meta: Metadata) -> dict[str, Any]:
    """Those of an image processor, as far as the file has them."""
    return {key: meta.get(key) for key in ("image_mean", "image_std") if key in meta}


def rename_with_biases(views: Views, prefix: str, stored_prefix: str, names: Mapping[str, str]) -> None:
    for suffix in (".weight", ".bias"):
        views.rename(prefix, stored_prefix, names, suffix)
