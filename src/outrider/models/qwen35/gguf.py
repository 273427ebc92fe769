"""The GGUF mappings of Qwen3.5 and Qwen3-Next, with their MTP heads, in llama.cpp's layout and in Ollama's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from outrider.checkpoints.gguf.metadata import Metadata
from outrider.checkpoints.gguf.views import View, Views, strided, transposed
from outrider.checkpoints.store import Indices
from outrider.models.layers.gguf import (
    MLP,
    QK_NORMS,
    SHARED_MLP,
    add_attention,
    layer_prefixes,
    map_attention_settings,
    map_decoder,
    map_softmax_moes,
)

_LAYER_NORMS = {"input_layernorm": "attn_norm", "post_attention_layernorm": "post_attention_norm"}
_HEAD_NORMS = {"pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm", "norm": "shared_head_norm"}
_ROPE_SECTIONS = ("rope.dimension_sections", "rope.mrope_", "mrope_sections")  # for text, the sections act as one
_VISION_KEYS, _VISION_TENSORS = ("vision", "image_token_id"), ("v.", "mm.")  # Ollama keeps the tower in the same file


@dataclass(frozen=True)
class _DeltaSizes:
    """The sizes of a Gated DeltaNet layer."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_kernel: int

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def values(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        return 2 * self.keys + self.values


_AddDelta = Callable[[Views, str, str, _DeltaSizes], None]


def map_dense(meta: Metadata, views: Views) -> dict[str, Any]:
    config, layers = _map_hybrid(meta, views, _add_tiled_delta)
    for layer, block in layers:
        views.rename(f"{layer}mlp.", block, MLP)
    return config | {"model_type": "qwen3_5_text", "intermediate_size": meta.count("feed_forward_length")}


def map_moe(meta: Metadata, views: Views) -> dict[str, Any]:
    if views.is_stored("blk.0.ssm_ba.weight"):  # Ollama gives Qwen3-Next this architecture's name
        return map_next(meta, views)
    return _map_with_experts(meta, views, _add_tiled_delta) | {"model_type": "qwen3_5_moe_text"}


def map_next(meta: Metadata, views: Views) -> dict[str, Any]:
    # The checkpoint's one matrix for q, k, v and z is two in the file, which may be of two types.
    config = _map_with_experts(meta, views, _add_grouped_delta)
    return config | {"model_type": "qwen3_next", "separate_projections": True}


def _map_with_experts(meta: Metadata, views: Views, add_delta: _AddDelta) -> dict[str, Any]:
    config, layers = _map_hybrid(meta, views, add_delta)
    config |= map_softmax_moes(meta, views, layers)
    for layer, block in layers:
        views.rename(f"{layer}mlp.shared_expert.", block, SHARED_MLP)
        gate = views.take(f"{block}ffn_gate_inp_shexp.weight")
        views[f"{layer}mlp.shared_expert_gate.weight"] = gate.reshape(1, config["hidden_size"])
    dense_width = meta.count("feed_forward_length", 0, least=0)
    return config | {"shared_expert_intermediate_size": meta.count("expert_shared_feed_forward_length", dense_width)}


def _map_hybrid(meta: Metadata, views: Views, add_delta: _AddDelta) -> tuple[dict[str, Any], list[tuple[str, str]]]:
    """Maps all but the feed-forward blocks. Returns the config and the layers' prefixes, the MTP head's included."""
    config = map_decoder(meta, views)
    config |= map_attention_settings(meta, views, config, partial=True)
    meta.ignore(*_ROPE_SECTIONS, *_VISION_KEYS)
    views.ignore(*_VISION_TENSORS)
    meta.require("ssm.v_head_reordered", add_delta is _add_tiled_delta)
    blocks = config["num_hidden_layers"]
    num_heads = meta.count("nextn_predict_layers", 0, least=0, most=min(1, blocks - 1))
    layers = blocks - num_heads
    is_delta, delta = _read_layer_kinds(meta, blocks, layers), _read_delta(meta)
    dim = config["head_dim"]
    sizes = (2 * config["num_attention_heads"] * dim, config["num_key_value_heads"] * dim)

    _add_norms(views, "model.", "", {"norm": "output_norm"})
    prefixes = layer_prefixes(meta)[:layers]
    if head := _add_head_ends(views, f"blk.{layers}." if num_heads else None):
        prefixes.append(("mtp.layers.0.", head))
    for index, (layer, block) in enumerate(prefixes):
        _add_norms(views, layer, block, _LAYER_NORMS)
        if index < layers and is_delta[index]:
            add_delta(views, f"{layer}linear_attn.", block, delta)
        else:
            add_attention(views, f"{layer}self_attn.", block, sizes)
            _add_norms(views, f"{layer}self_attn.", block, QK_NORMS)
    config |= {
        "num_hidden_layers": layers,
        "mtp_num_hidden_layers": int(bool(head)),
        "layer_types": ["linear_attention" if flag else "full_attention" for flag in is_delta],
        "linear_num_key_heads": delta.key_heads,
        "linear_num_value_heads": delta.value_heads,
        "linear_key_head_dim": delta.key_dim,
        "linear_value_head_dim": delta.value_dim,
        "linear_conv_kernel_dim": delta.conv_kernel,
    }
    return config, prefixes


def _add_head_ends(views: Views, block: str | None) -> str | None:
    """Adds what comes before and after the MTP head's layer. Returns that layer's prefix, if the file has a head."""
    if block and views.is_stored(f"{block}nextn.eh_proj.weight"):
        views.rename("mtp.", f"{block}nextn.", {"fc": "eh_proj"})
        _add_norms(views, "mtp.", f"{block}nextn.", _HEAD_NORMS)
        views.ignore("mtp.")  # the head that `ollama create` replaced with this one
        return block
    if views.is_stored("mtp.fc.weight"):  # Ollama leaves these as the checkpoint has them, the norms with no 1 added
        views.rename("mtp.", "mtp.", {name: name for name in ("fc", *_HEAD_NORMS)})
        return "mtp.layers.0."
    return None


def _read_layer_kinds(meta: Metadata, blocks: int, layers: int) -> list[bool]:
    """Whether each layer is recurrent."""
    interval, kv_heads = meta.count("full_attention_interval", 4), meta.get("attention.head_count_kv")
    if "attention.recurrent_layers" in meta:
        return list(map(bool, meta.numbers("attention.recurrent_layers", blocks)))[:layers]
    if isinstance(kv_heads, list) and 0 in kv_heads:  # Ollama's way to say so
        if len(kv_heads) not in (layers, blocks):
            raise meta.bad("attention.head_count_kv", f"a list of {layers:,} numbers")
        return [count == 0 for count in kv_heads[:layers]]
    return [(index + 1) % interval != 0 for index in range(layers)]


def _read_delta(meta: Metadata) -> _DeltaSizes:
    key_heads, value_heads = meta.count("ssm.group_count"), meta.count("ssm.time_step_rank")
    values = meta.count("ssm.inner_size")
    if value_heads % key_heads or values % value_heads:
        raise meta.bad("ssm.time_step_rank", "a multiple of ssm.group_count that divides ssm.inner_size")
    key_dim, conv_kernel = meta.count("ssm.state_size"), meta.count("ssm.conv_kernel", least=2)
    return _DeltaSizes(key_heads, value_heads, key_dim, values // value_heads, conv_kernel)


def _add_norms(views: Views, module: str, block: str, names: Mapping[str, str]) -> None:
    for name, stored in names.items():
        views[f"{module}{name}.weight"] = views.take(f"{block}{stored}.weight").transformed(lambda scales: scales - 1)


def _add_tiled_delta(views: Views, module: str, block: str, s: _DeltaSizes) -> None:
    """Adds a delta layer whose file has the value heads tiled. The checkpoint has them grouped by key head."""
    gates = _take_pair(views, block, "ssm_beta_alpha", {"ssm_beta": s.value_heads, "ssm_alpha": s.value_heads})
    _add_delta(views, module, block, s, _take_qkv_and_z(views, block, s) + gates, tiles=s.value_heads // s.key_heads)


def _add_grouped_delta(views: Views, module: str, block: str, s: _DeltaSizes) -> None:
    group = s.value_heads // s.key_heads
    both = views.take(f"{block}ssm_ba.weight").expect_rows(2 * s.value_heads)
    gates = [both.pick(strided(2 * group, first, group), s.value_heads, both.width) for first in (0, group)]
    take = _take_interleaved if views.is_stored(f"{block}ssm_in.weight") else _take_qkv_and_z
    _add_delta(views, module, block, s, take(views, block, s) + gates, tiles=1)


def _add_delta(views: Views, module: str, block: str, s: _DeltaSizes, inputs: list[View], tiles: int) -> None:
    qkv, z, *gates = inputs
    conv = views.take(f"{block}ssm_conv1d.weight").expect_rows(s.channels).reshape(s.channels, 1, s.conv_kernel)
    bias_name = "ssm_dt" if views.is_stored(f"{block}ssm_dt") else "ssm_dt.bias"  # the first is Ollama's
    decay, dt_bias = (views.take(block + name).expect_rows(s.value_heads) for name in ("ssm_a", bias_name))
    out = views.take(f"{block}ssm_out.weight").expect(z.width, s.values)

    per_head, per_value = transposed(s.key_heads, tiles), transposed(s.key_heads, tiles, s.value_dim)
    per_channel = transposed(s.key_heads, tiles, s.value_dim, first=2 * s.keys)
    views[f"{module}in_proj_qkv.weight"] = qkv.pick(per_channel)
    views[f"{module}conv1d.weight"] = conv.pick(per_channel)
    views[f"{module}in_proj_z.weight"] = z.pick(per_value)
    views[f"{module}in_proj_b.weight"], views[f"{module}in_proj_a.weight"] = (gate.pick(per_head) for gate in gates)
    views[f"{module}dt_bias"] = dt_bias.pick(per_head)
    views[f"{module}A_log"] = decay.pick(per_head).transformed(lambda rates: np.log(-rates))
    views[f"{module}out_proj.weight"] = replace(out, columns=per_value) if min(tiles, s.key_heads) > 1 else out
    views.rename(module, block, {"norm": "ssm_norm"})


def _take_qkv_and_z(views: Views, block: str, s: _DeltaSizes) -> list[View]:
    return _take_pair(views, block, "attn_qkv_gate", {"attn_qkv": s.channels, "attn_gate": s.values})


def _take_interleaved(views: Views, block: str, s: _DeltaSizes) -> list[View]:
    """qkv and z from the first converter's one matrix, which has q, k, v and z for one key head after another."""
    whole = views.take(f"{block}ssm_in.weight").expect_rows(s.channels + s.values)
    key, value = s.key_dim, s.values // s.key_heads
    cuts = ((0, key), (key, key), (2 * key, value), (2 * key + value, value))
    q, k, v, z = (strided(2 * (key + value), first, count) for first, count in cuts)

    def qkv(rows: Indices) -> Indices:
        return np.select([rows < s.keys, rows < 2 * s.keys], [q(rows), k(rows - s.keys)], v(rows - 2 * s.keys))

    return [whole.pick(qkv, s.channels, whole.width), whole.pick(z, s.values, whole.width)]


def _take_pair(views: Views, block: str, joined: str, rows: Mapping[str, int]) -> list[View]:
    """Two matrices that have the same input, which newer converters join."""
    if not views.is_stored(f"{block}{joined}.weight"):
        return [views.take(f"{block}{stored}.weight").expect_rows(count) for stored, count in rows.items()]
    first, second = rows.values()
    both = views.take(f"{block}{joined}.weight").expect_rows(first + second)
    return [both.cut(0, first), both.cut(first, second)]
