"""The GGUF mapping of DFlash, DFlash2 and DSpark, which share one architecture there."""

from typing import Any

from outrider.checkpoints import Metadata, Views
from outrider.checkpoints.gguf.metadata import Strings
from outrider.models.layers.gguf import LAYER_NORMS, MLP, QK_NORMS, add_attention, map_attention_settings
from outrider.models.layers.windows_gguf import map_windows

_ENDS = {"fc": "fc", "hidden_norm": "enc.output_norm", "norm": "output_norm"}
_SELECTOR = {
    "predecessor_codebook": "selector_predecessor",
    "successor_codebook": "selector_successor",
    "hidden_projection": "selector_hidden",
}
_DFLASH2_KEYS = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
_AS_THEY_ARE = {
    "is_causal": "attention.causal",
    "sample_from_anchor": "sample_from_anchor",
    "input_embedding_scale": "embedding_scale",
    "output_multiplier": "logit_scale",
    "final_logit_softcapping": "final_logit_softcapping",
}


def map_dflash(meta: Metadata, views: Views) -> dict[str, Any]:
    config: dict[str, Any] = {
        "architectures": ["DFlashDraftModel"],
        "hidden_size": meta.count("embedding_length"),
        "intermediate_size": meta.count("feed_forward_length"),
        "num_hidden_layers": meta.count("block_count", most=1024),
        "num_attention_heads": meta.count("attention.head_count", most=4096),
        "max_position_embeddings": meta.count("context_length"),
        "rms_norm_eps": meta.number("attention.layer_norm_rms_epsilon"),
        "block_size": meta.count("block_size", 16),
        "aux_hidden_state_layer_ids": meta.get("target_layers", []),
        **{name: meta.get(key) for name, key in _AS_THEY_ARE.items()},
    }
    config |= map_attention_settings(meta, views, config) | _map_tokens(meta, views)
    config |= map_windows(meta) if meta.get("attention.sliding_window") else {}
    meta.ignore("rope.dimension_sections")  # for a target that sees images. All pairs turn with time
    views.rename("mtp.", "", _ENDS)
    sizes = config["num_attention_heads"] * config["head_dim"], config["num_key_value_heads"] * config["head_dim"]
    layers = [(f"mtp.layers.{index}.", f"blk.{index}.") for index in range(config["num_hidden_layers"])]
    for layer, block in layers:
        views.rename(layer, block, LAYER_NORMS)
        views.rename(f"{layer}mlp.", block, MLP)
        views.rename(f"{layer}self_attn.", block, QK_NORMS)
        add_attention(views, f"{layer}self_attn.", block, sizes)
    if views.is_stored("markov_w1.weight"):
        return config | _map_dspark(meta, views)
    return config | _map_dflash2(meta, views, layers) if views.is_stored("selector_hidden.weight") else config


def _map_tokens(meta: Metadata, views: Views) -> dict[str, Any]:
    """The file has the target's tokenizer, and only those of the embedding and the LM head that differ."""
    ggml, config = meta.root.section("tokenizer.ggml"), dict[str, Any]()
    tokens = ggml.get("tokens")
    for flag, name, stored in (
        ("has_own_embedding", "embed_tokens", "token_embd"),
        ("has_own_lm_head", "lm_head", "output"),
    ):
        if views.is_stored(f"{stored}.weight"):
            views.rename("mtp.", "", {name: stored})
            config[flag] = True
    if views.is_stored("d2t"):
        count = views.take("output.weight").shape[0]
        config |= {"draft_vocab_size": count, "draft_token_ids": list(map(int, views.read_vector("d2t", count)))}
    return config | {
        "vocab_size": meta.get("vocab_size", tokens.count if isinstance(tokens, Strings) else None),
        "mask_token_id": ggml.count("mask_token_id", least=0),
    }


def _map_dflash2(meta: Metadata, views: Views, layers: list[tuple[str, str]]) -> dict[str, Any]:
    views.rename("mtp.candidate_selector.", "", _SELECTOR)
    for layer, block in layers:
        for name, stored in (("attention_conv", "attn_conv"), ("mlp_conv", "ffn_conv")):
            views[f"{layer}{name}.base_kernel"] = views.take(f"{block}{stored}_base")
            views[f"{layer}{name}.kernel_projection.weight"] = views.take(f"{block}{stored}_proj.weight")
    return {key: meta.count(key) for key in _DFLASH2_KEYS}


def _map_dspark(meta: Metadata, views: Views) -> dict[str, Any]:
    views.rename("mtp.markov_head.", "", {"markov_w1": "markov_w1", "markov_w2": "markov_w2"})
    views.ignore("conf_proj.")
    meta.ignore("has_confidence_head")
    is_recurrent = views.is_stored("joint_proj.weight")
    for suffix in (".weight", ".bias") * is_recurrent:
        views.rename("mtp.markov_head.", "", {"joint_proj": "joint_proj"}, suffix)
    return {
        "architectures": ["DSparkDraftModel"],
        "markov_rank": views.take("markov_w1.weight").width,
        "markov_head_type": "rnn" if is_recurrent else "vanilla",
        "sample_from_anchor": meta.flag("sample_from_anchor", True),
    }
