"""Gemma 4's assistant: a few narrow layers with no keys of their own, which attend to the target's.

Every guess of a draft stands at the newest token's position, and sees the keys before it. So its row is filed under
the position before, and turned one further.
"""

from dataclasses import replace
from functools import partial
from typing import Any

from outrider.checkpoints import Metadata, Views
from outrider.circuit import Circuit, CircuitBuilder, DraftScores, Role, Weight, ops
from outrider.models.config import Config
from outrider.models.drafters.fitting import check_sizes, misfit
from outrider.models.gemma4.settings import Layer, read_layers
from outrider.models.layers.decoder import ATTENTION, read_decoder, read_text_config
from outrider.models.layers.feed_forward import GELU, mlp
from outrider.models.layers.gguf import MLP, SANDWICH_NORMS
from outrider.models.layers.mtp import HEAD
from outrider.models.layers.windows import SLIDING
from outrider.models.layers.windows_gguf import map_layer_ropes, map_windows

MODEL_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")
_MODEL = HEAD["model"]


def attach(outer: Config, target: Circuit) -> Circuit:
    config, tied = read_text_config(outer, tied=True)
    config.text("hidden_activation", GELU[0], among=GELU)
    config = config.with_values(use_bidirectional_attention=False, num_kv_shared_layers=0)
    d = read_decoder(config.with_defaults(num_key_value_heads=4), head_dim=256, tied=tied)
    if target.family != "Gemma 4":
        raise misfit(outer.model, f"it is the assistant of a Gemma 4, and this one is a {target.family}")
    check_sizes(outer.model, outer.count("backbone_hidden_size", 1536), d.vocab_size, target)

    c, stores = CircuitBuilder(), _last_stores(target)
    norm = partial(c.rms_norm, eps=d.eps)
    token = c.scale(c.embed(target.embedding), target.width**0.5)
    x = c.linear(c.concat(token, c.hidden(target.width)), HEAD["pre_projection"], d.hidden_size)
    for index, layer in enumerate(read_layers(config.with_defaults(sliding_window=512), d)):
        w, dim = _MODEL["layers"][index], layer.head_dim
        kv = c.read_kv(_store_for(layer, stores, outer.model))
        q = c.linear(norm(x, w["input_layernorm"]), w["self_attn"]["q_proj"], d.heads * dim, bias=d.attention_bias)
        angles = c.rope_angles(layer.rotary.frequencies, layer.rotary.attention_factor, shift=1)
        y = c.attend(c.rope(norm(q, w["self_attn"]["q_norm"], group=dim), angles, dim), kv, scale=1.0)
        y = c.linear(y, w["self_attn"]["o_proj"], d.hidden_size, bias=d.attention_bias)
        x = c.add(x, norm(y, w["post_attention_layernorm"]))
        y = mlp(c, norm(x, w["pre_feedforward_layernorm"]), w["mlp"], layer.mlp_width, activation=ops.Gelu())
        x = c.mul(c.add(x, norm(y, w["post_feedforward_layernorm"])), c.constant(w.tensor("layer_scalar", 1)))
    x = norm(x, _MODEL["norm"])
    draft = c.graph(c.concat(x, c.linear(x, HEAD["post_projection"], target.width)))
    table = _MODEL["embed_tokens"] if tied else HEAD["lm_head"]
    lm_head = Weight(f"{table.path}.weight", (d.vocab_size, d.hidden_size), role=Role.VOCABULARY)
    return replace(target, draft=draft, draft_scores=DraftScores(lm_head))


def _last_stores(target: Circuit) -> dict[str, ops.StoreKv]:
    """By type of layer. The last layer sees all keys, and a window as long as the context leaves no other trace."""
    attends = [value for value in target.forward.values if isinstance(value.op, ops.Attend)]
    full_angles = attends[-1].inputs[0].inputs[1]
    kinds = {ATTENTION if y.inputs[0].inputs[1] is full_angles else SLIDING: y.inputs[1].op for y in attends}
    return {kind: op for kind, op in kinds.items() if isinstance(op, ops.StoreKv)}


def _store_for(layer: Layer, stores: dict[str, ops.StoreKv], name: str) -> ops.StoreKv:
    store = stores.get(layer.kind)
    if not store or (store.cache.head_dim, store.cache.heads) != (layer.head_dim, layer.kv_heads):
        raise misfit(name, f"it reads a {layer.kind} layer with {layer.kv_heads} KV heads of {layer.head_dim}")
    return store


def map_gguf(meta: Metadata, views: Views) -> dict[str, Any]:
    config = map_windows(meta)
    kinds, dims = config["layer_types"], {}
    for kind, suffix in ((ATTENTION, ""), (SLIDING, "_swa")):
        dims[kind] = meta.count(f"attention.key_length{suffix}", most=4096)
    for index in range(len(kinds)):
        layer, block = f"{_MODEL['layers'][index].path}.", f"blk.{index}."
        views.rename(layer, block, SANDWICH_NORMS)
        views.rename(f"{layer}mlp.", block, MLP)
        views.rename(
            f"{layer}self_attn.", block, {"q_proj": "attn_q", "q_norm": "attn_q_norm", "o_proj": "attn_output"}
        )
        views[f"{layer}layer_scalar"] = views.take(f"{block}layer_output_scale.weight")
    views.rename("mtp.model.", "", {"embed_tokens": "token_embd", "norm": "output_norm"})
    views.rename("mtp.", "nextn.", {name: name for name in ("pre_projection", "post_projection")})
    views.ignore("masked_embd_")
    # The converter writes these for any Gemma 4. They repeat the sizes above, or concern what an assistant lacks.
    meta.ignore("attention.value_length", "rope.dimension_count", "attention.shared_kv_layers", "nextn_predict_layers")
    meta.ignore("embedding_length_per_layer_input", "expert_", "final_logit_softcapping", "vocab_size")
    kv_heads = meta.per_layer("attention.head_count_kv", len(kinds))
    sizes = [
        {"head_dim": dims[kind], "num_key_value_heads": count} for kind, count in zip(kinds, kv_heads, strict=True)
    ]
    return (
        config
        | map_layer_ropes(meta, views, dims[ATTENTION])
        | {
            "model_type": MODEL_TYPES[0],
            "backbone_hidden_size": meta.count("embedding_length_out"),
            "vocab_size": views.take("token_embd.weight").shape[0],
            "hidden_size": meta.count("embedding_length"),
            "intermediate_size": meta.count("feed_forward_length"),
            "num_hidden_layers": len(kinds),
            "num_attention_heads": meta.count("attention.head_count", most=4096),
            "num_key_value_heads": kv_heads[0],
            "max_position_embeddings": meta.count("context_length"),
            "rms_norm_eps": meta.number("attention.layer_norm_rms_epsilon"),
            "per_layer_config": {str(index): size for index, size in enumerate(sizes)},
        }
    )
