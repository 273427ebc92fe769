"""The GGUF mappings of the shared blocks.

A `map_` function adds a block's tensors to the views, under a checkpoint's names, and returns its keys of config.json.
An `add_` function only adds tensors, those of one layer.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from outrider.checkpoints.gguf.metadata import Metadata
from outrider.checkpoints.gguf.views import Order, Views, strided, transposed
from outrider.errors import CheckpointError

MLP = {"gate_proj": "ffn_gate", "up_proj": "ffn_up", "down_proj": "ffn_down"}
SHARED_MLP = {name: f"{stored}_shexp" for name, stored in MLP.items()}
LAYER_NORMS = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}
SANDWICH_NORMS = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
FINAL_NORM = {"norm": "output_norm"}
QK_NORMS = {"q_norm": "attn_q_norm", "k_norm": "attn_k_norm"}
SOFTMAX_GATING, SIGMOID_GATING = 1, 2  # values of expert_gating_func
GGUF_POOLING, RANK = "gguf_pooling", "rank"  # a config's key for how its file pools, and a reranker's value
_POOLING_TYPES = (None, "mean", "cls", "lasttoken", RANK)


def map_transformer(
    meta: Metadata,
    views: Views,
    *,
    qkv_bias: bool = False,
    output_bias: bool = False,
    qk_norm: bool = False,
    interleaved_rope: bool = False,
) -> dict[str, Any]:
    """Maps all of a pre-norm transformer but its feed-forward blocks.

    A checkpoint's RoPE pairs the two halves of a head. `interleaved_rope` says that the converter moved each pair's
    rows of q and k next to each other.
    """
    config = map_decoder(meta, views)
    config |= map_attention_settings(meta, views, config)
    dim = config["head_dim"]
    sizes = (config["num_attention_heads"] * dim, config["num_key_value_heads"] * dim)
    order = transposed(2, dim // 2) if interleaved_rope else np.asarray
    for layer, block in layer_prefixes(meta):
        module = f"{layer}self_attn."
        views.rename(layer, block, LAYER_NORMS)
        add_attention(views, module, block, sizes, bias=qkv_bias, order=order)
        if output_bias:
            views.rename(module, block, {"o_proj": "attn_output"}, ".bias")
        if qk_norm:
            views.rename(module, block, QK_NORMS)
    return config


def map_mlps(meta: Metadata, views: Views, *, bias: bool = False) -> dict[str, Any]:
    """Maps a gated MLP in every layer."""
    meta.require("expert_count", 0)
    meta.require("expert_used_count", 0)
    for layer, block in layer_prefixes(meta):
        for suffix in (".weight", ".bias") if bias else (".weight",):
            views.rename(f"{layer}mlp.", block, MLP, suffix)
    return {"intermediate_size": meta.count("feed_forward_length")}


def map_softmax_moes(meta: Metadata, views: Views, layers: list[tuple[str, str]]) -> dict[str, Any]:
    """Maps a softmax router and its experts in each of these layers."""
    meta.require("expert_gating_func", SOFTMAX_GATING)
    count, width = meta.count("expert_count"), meta.count("expert_feed_forward_length")
    for layer, block in layers:
        add_experts(views, f"{layer}mlp.", block, tuple(MLP), (count, width, meta.count("embedding_length")))
    normalising = {"norm_topk_prob": meta.flag("norm_top_k_prob", True)} if "norm_top_k_prob" in meta else {}  # Ollama
    return normalising | {
        "num_experts": count,
        "num_experts_per_tok": meta.count("expert_used_count", most=count),
        "moe_intermediate_size": width,
    }


def map_moes_with_shared_expert(meta: Metadata, views: Views, layers: list[tuple[str, str]]) -> dict[str, Any]:
    """As `map_softmax_moes`, with a gated expert that every token visits."""
    config = map_softmax_moes(meta, views, layers)
    for layer, block in layers:
        views.rename(f"{layer}mlp.shared_expert.", block, SHARED_MLP)
        gate = views.take(f"{block}ffn_gate_inp_shexp.weight")
        views[f"{layer}mlp.shared_expert_gate.weight"] = gate.reshape(1, meta.count("embedding_length"))
    dense_width = meta.count("feed_forward_length", 0, least=0)
    return config | {"shared_expert_intermediate_size": meta.count("expert_shared_feed_forward_length", dense_width)}


def map_decoder(
    meta: Metadata, views: Views, final_norm: Mapping[str, str] = FINAL_NORM, *, eps: float | None = None
) -> dict[str, Any]:
    """Maps the common sizes, the embedding, the final norm and the LM head. `eps` is for a file that has none."""
    meta.require("attention.causal", True)
    meta.require("tensor_data_layout", "Meta AI original pth")
    views.rename("model.", "", {"embed_tokens": "token_embd", **final_norm})
    is_tied = not views.is_stored("output.weight")
    if not is_tied:
        views.rename("", "", {"lm_head": "output"})
    pooling = read_pooling_type(meta)
    if pooling == RANK:  # its head is the two rows of the LM head that score yes and no
        meta.ignore("classifier.output_labels")
        views["score.weight"] = views.take("cls.output.weight").expect(2, meta.count("embedding_length"))
    return ({GGUF_POOLING: pooling} if pooling else {}) | {
        "vocab_size": meta.count("vocab_size", views.take("token_embd.weight").shape[0]),
        "hidden_size": meta.count("embedding_length"),
        "num_hidden_layers": meta.count("block_count", most=1024),
        "num_attention_heads": meta.count("attention.head_count", most=4096),
        "max_position_embeddings": meta.count("context_length"),
        "rms_norm_eps": meta.number("attention.layer_norm_rms_epsilon", eps),
        "tie_word_embeddings": is_tied,
    }


def read_pooling_type(meta: Metadata) -> str | None:
    return _POOLING_TYPES[meta.count("pooling_type", 0, least=0, most=len(_POOLING_TYPES) - 1)]


def map_attention_settings(
    meta: Metadata, views: Views, config: dict[str, Any], *, partial: bool = False
) -> dict[str, Any]:
    """Maps the sizes of grouped-query attention, and its RoPE, which may rotate only part of a head if `partial`."""
    heads = config["num_attention_heads"]
    head_dim = meta.count("attention.key_length", config["hidden_size"] // heads, most=4096)
    if head_dim % 2:
        raise meta.bad("attention.key_length", "even")
    meta.require("attention.value_length", head_dim)
    meta.require("attention.head_dim", head_dim)  # Ollama
    if not partial:
        meta.require("rope.dimension_count", head_dim)
    rotary_dim = meta.count("rope.dimension_count", head_dim, most=head_dim)
    rope = {"rope_theta": meta.number("rope.freq_base", 10_000.0), **_read_scaling(meta, views, rotary_dim, config)}
    if partial:
        rope["partial_rotary_factor"] = (rotary_dim + 0.25) / head_dim  # survives the rounding of the product
    return {
        "num_key_value_heads": meta.count("attention.head_count_kv", heads, most=heads),
        "head_dim": head_dim,
        "rope_parameters": rope,
    }


def _read_scaling(meta: Metadata, views: Views, rotary_dim: int, config: dict[str, Any]) -> dict[str, Any]:
    implied = "longrope" if views.is_stored("rope_factors_long.weight") else "linear"
    kind = meta.text("rope.scaling.type", implied, among=("none", "linear", "yarn", "longrope"))
    key = "rope.scaling.factor" if "rope.scaling.factor" in meta else "rope.scale_linear"
    factor = 1.0 if not meta.get(key) or kind == "none" else meta.number(key)
    context = config["max_position_embeddings"]
    original = meta.count("rope.scaling.original_context_length", context)
    meta.get("rope.scaling.finetuned")  # only informs

    if kind == "longrope":
        long = [factor * value for value in views.read_vector("rope_factors_long.weight", rotary_dim // 2)]
        rope = _read_rope_factors(meta, views, "rope_factors_short.weight", rotary_dim, factor, original)
        return rope | {"long_factor": long}
    if kind != "yarn" and views.is_stored("rope_freqs.weight"):  # Llama 3's scaling, worked out by the converter
        return _read_rope_factors(meta, views, "rope_freqs.weight", rotary_dim, factor, context)
    meta.require("rope.scaling.attn_factor", 1.0)
    if kind != "yarn":
        return {"rope_type": "default"} if factor == 1 else {"rope_type": "linear", "factor": factor}
    meta.require("rope.scaling.yarn_ext_factor", 1.0)
    given = "rope.scaling.yarn_attn_factor" in meta
    return {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": original,
        "beta_fast": meta.number("rope.scaling.yarn_beta_fast", 32.0),
        "beta_slow": meta.number("rope.scaling.yarn_beta_slow", 1.0),
        "truncate": meta.flag("rope.scaling.yarn_truncate", True),
        "attention_factor": meta.number("rope.scaling.yarn_attn_factor") if given else None,
    }


def _read_rope_factors(
    meta: Metadata, views: Views, stored: str, rotary_dim: int, factor: float, context: int
) -> dict[str, Any]:
    """RoPE with a stored divisor for each frequency, which is what longrope has within its original context."""
    return {
        "rope_type": "longrope",
        "short_factor": [factor * value for value in views.read_vector(stored, rotary_dim // 2)],
        "attention_factor": meta.number("rope.scaling.attn_factor", 1.0),
        "original_max_position_embeddings": context,
    }


def add_attention(
    views: Views,
    module: str,
    block: str,
    sizes: tuple[int, int],
    *,
    bias: bool = False,
    order: Order = np.asarray,
    output: str = "o_proj",
) -> None:
    """Adds the four projections of attention. A converter may have joined q, k and v.

    `sizes` are the rows of q, and those of k or v. `order` is that of the rows of q and k.
    """
    q_rows, kv_rows = sizes
    cuts = {"q": (0, q_rows), "k": (q_rows, kv_rows), "v": (q_rows + kv_rows, kv_rows)}
    views.rename(module, block, {output: "attn_output"})
    for suffix in ("weight", "bias") if bias else ("weight",):
        for letter, (first, count) in cuts.items():
            if views.is_stored(f"{block}attn_qkv.{suffix}"):
                view = views.take(f"{block}attn_qkv.{suffix}").expect_rows(q_rows + 2 * kv_rows).cut(first, count)
            else:
                view = views.take(f"{block}attn_{letter}.{suffix}").expect_rows(count)
            views[f"{module}{letter}_proj.{suffix}"] = view if letter == "v" else view.pick(order)


def add_one_plus_norms(views: Views, module: str, block: str, names: Mapping[str, str]) -> None:
    """Adds norms that scale by one plus their weight. The converter has added the one."""
    for name, stored in names.items():
        views[f"{module}{name}.weight"] = views.take(f"{block}{stored}.weight").transformed(lambda scales: scales - 1)


def add_experts(views: Views, module: str, block: str, names: tuple[str, ...], shape: tuple[int, int, int]) -> None:
    """Adds a router and its experts. `names` are those of gate, up and down; `shape` is that of the stacked gates."""
    views.rename(module, block, {"gate": "ffn_gate_inp"})
    if views.is_stored(f"{block}mlp.experts.0.{names[0]}.weight"):
        _add_unstacked_experts(views, module, block, names, shape[0])
    else:
        add_stacked_experts(views, module, block, names, shape)


def add_stacked_experts(views: Views, module: str, block: str, names: tuple[str, ...], shape: tuple[int, ...]) -> None:
    """As `add_experts`, without the router."""
    count, width, inputs = shape
    if views.is_stored(f"{block}ffn_gate_up_exps.weight"):
        both = views.take(f"{block}ffn_gate_up_exps.weight").expect(count, 2 * width, inputs)
        gate, up = (both.pick(strided(2 * width, first, width), *shape) for first in (0, width))
    else:
        gate, up = (views.take(f"{block}ffn_{name}_exps.weight").expect(*shape) for name in ("gate", "up"))
    down = views.take(f"{block}ffn_down_exps.weight").expect(count, inputs, width)
    for name, stack in zip(names, (gate, up, down), strict=True):
        views.add_stack(f"{module}experts.{{}}.{name}.weight", stack)


def _add_unstacked_experts(views: Views, module: str, block: str, names: tuple[str, ...], count: int) -> None:
    """Adds experts that are a tensor each, as Ollama leaves those of an MTP head."""
    for name in names:
        first = views.take(f"{block}mlp.experts.0.{name}.weight").tensor
        for index in range(count):
            view = views.take(f"{block}mlp.experts.{index}.{name}.weight")
            if view.tensor.type != first.type:  # they are packed as one stack
                raise CheckpointError(f"In {first.path}, {view.tensor.name!r} has another type than {first.name!r}.")
            views[f"{module}experts.{index}.{name}.weight"] = view


def layer_prefixes(meta: Metadata) -> list[tuple[str, str]]:
    """The prefix of each layer's tensors, in the checkpoint and in the file."""
    return [(f"model.layers.{index}.", f"blk.{index}.") for index in range(meta.count("block_count", most=1024))]
