"""Qwen3.5 and Qwen3-Next: Gated DeltaNet layers, a gated attention layer after every few, and an MTP head.

The feed-forward blocks are dense, or routed experts beside a gated shared one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from outrider.circuit import Circuit, CircuitBuilder, Value, Weights
from outrider.models.config import Config
from outrider.models.layers.decoder import (
    ATTENTION,
    MODEL,
    RECURRENT,
    Decoder,
    per_head_rows,
    read_decoder,
    read_text_config,
)
from outrider.models.layers.feed_forward import SILU, SoftmaxMoe, mlp, read_sparse_layers, router
from outrider.models.layers.gated_attention import GatedAttention, norm
from outrider.models.layers.mtp import head_graph
from outrider.models.layers.rope import read_rotary

_L2_EPS = 1e-6


@dataclass(frozen=True)
class _DeltaSizes:
    """The sizes of a Gated DeltaNet layer."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_kernel: int


_Projections = Callable[[CircuitBuilder, Value, Weights, _DeltaSizes], list[Value]]  # gives qkv, z, b and a


def build(config: Config) -> Circuit:
    return _build(config, "Qwen3.5", _separate_projections, has_experts=False, default_mtp_layers=0)


def build_moe(config: Config) -> Circuit:
    return _build(config, "Qwen3.5-MoE", _separate_projections, has_experts=True, default_mtp_layers=0)


def build_next(config: Config) -> Circuit:
    """The circuit of Qwen3-Next, whose checkpoints have an MTP head that their config does not mention."""
    is_separate = config.flag("separate_projections", False)  # as a GGUF file has them
    project = _separate_projections if is_separate else _interleaved_projections
    return _build(config, "Qwen3-Next", project, has_experts=True, default_mtp_layers=1)


def _build(outer: Config, family: str, project: _Projections, *, has_experts: bool, default_mtp_layers: int) -> Circuit:
    config, tied = read_text_config(outer)
    d = read_decoder(config, head_dim=256, tied=tied)
    rotary = read_rotary(config, d.head_dim, config.count("max_position_embeddings", 32768), fraction=0.25)
    delta = _read_delta_sizes(config)
    sparse_layers = read_sparse_layers(config, d.layers) if has_experts else set()
    config.text("hidden_act", "silu", among=SILU)
    config.text("output_gate_type", "silu", among=SILU)
    config.refuse("attn_output_gate", "this family's attention without its gate", unless=True)
    config.refuse("mtp_use_dedicated_embeddings", "an MTP head with an embedding of its own")

    c = CircuitBuilder()
    angles = c.rope_angles(rotary.frequencies, rotary.attention_factor)
    attention = GatedAttention(d.heads, d.kv_heads, d.head_dim, d.eps, d.attention_bias)

    def feed_forward(x: Value, w: Weights, is_sparse: bool) -> Value:
        return _moe(c, x, w, config) if is_sparse else mlp(c, x, w, config.count("intermediate_size"))

    x = embedded = d.embed(c)
    for index, kind in enumerate(_read_layer_kinds(config, d.layers)):
        w = MODEL["layers"][index]
        y = norm(c, x, w["input_layernorm"], d.eps)
        if kind == ATTENTION:
            x = c.add(x, attention.build(c, y, angles, w["self_attn"]))
        else:
            x = c.add(x, _gated_delta(c, project(c, y, w["linear_attn"], delta), w["linear_attn"], d, delta))
        x = c.add(x, feed_forward(norm(c, x, w["post_attention_layernorm"], d.eps), w["mlp"], index in sparse_layers))
    forward, logits, draft = c.graph(norm(c, x, MODEL["norm"], d.eps)), d.lm_head(c), None
    if config.count("mtp_num_hidden_layers", default_mtp_layers, least=0):
        draft = head_graph(c, embedded, angles, attention, partial(feed_forward, is_sparse=bool(sparse_layers)))

    aliases = (("model.", "model.language_model."), *d.aliases)  # as it is nested in a vision checkpoint
    return Circuit(family, rotary.max_context, forward, logits, draft, aliases)


def _separate_projections(c: CircuitBuilder, x: Value, w: Weights, s: _DeltaSizes) -> list[Value]:
    keys, values = s.key_heads * s.key_dim, s.value_heads * s.value_dim
    widths = {"qkv": 2 * keys + values, "z": values, "b": s.value_heads, "a": s.value_heads}
    return [c.linear(x, w[f"in_proj_{name}"], width) for name, width in widths.items()]


def _interleaved_projections(c: CircuitBuilder, x: Value, w: Weights, s: _DeltaSizes) -> list[Value]:
    """The projections from two tensors, which hold each key head's parts side by side."""
    group = s.value_heads // s.key_heads
    sizes = {"qkvz": (s.key_dim, s.key_dim, group * s.value_dim, group * s.value_dim), "ba": (group, group)}

    def take(name: str, letters: str) -> Value:
        rows = tuple(rows for letter in letters for rows in per_head_rows(s.key_heads, sizes[name], name.index(letter)))
        return c.linear(x, w[f"in_proj_{name}"], s.key_heads * sum(sizes[name]), rows=rows)

    return [take("qkvz", "qkv"), take("qkvz", "z"), take("ba", "b"), take("ba", "a")]


def _gated_delta(c: CircuitBuilder, projections: list[Value], w: Weights, d: Decoder, s: _DeltaSizes) -> Value:
    qkv, z, b, a = projections
    keys = s.key_heads * s.key_dim
    q, k, v = c.split(c.causal_conv(qkv, w["conv1d"], s.conv_kernel), keys, keys, z.width)
    q, k = c.l2_norm(q, s.key_dim, _L2_EPS, gain=s.key_dim**-0.5), c.l2_norm(k, s.key_dim, _L2_EPS)
    decay = c.decay(a, w.tensor("A_log", s.value_heads), w.tensor("dt_bias", s.value_heads))
    y = c.delta_rule(q, k, v, decay, c.sigmoid(b), s.key_dim, layer=w, storage="ssm_h_storage")
    y = c.rms_norm(y, w["norm"], d.eps, group=s.value_dim)  # the one norm that scales by its weight alone
    return c.linear(c.silu_gate(z, y), w["out_proj"], d.hidden_size)


def _moe(c: CircuitBuilder, x: Value, w: Weights, config: Config) -> Value:
    routed = SoftmaxMoe.read(config, normalised=True).build(c, x, w)
    shared_width = config.count("shared_expert_intermediate_size")
    return c.add(routed, mlp(c, x, w["shared_expert"], shared_width, gate=router(c, x, w["shared_expert_gate"], 1)))


def _read_delta_sizes(config: Config) -> _DeltaSizes:
    value_heads = config.count("linear_num_value_heads", 32, most=4096)
    return _DeltaSizes(
        key_heads=config.divisor("linear_num_key_heads", value_heads, 16),
        value_heads=value_heads,
        key_dim=config.count("linear_key_head_dim", 128, most=4096),
        value_dim=config.count("linear_value_head_dim", 128, most=4096),
        conv_kernel=config.count("linear_conv_kernel_dim", 4, least=2),
    )


def _read_layer_kinds(config: Config, layers: int) -> list[str]:
    interval = config.count("full_attention_interval", 4)
    default = [RECURRENT if (index + 1) % interval else ATTENTION for index in range(layers)]
    return config.per_layer("layer_types", default, among=(ATTENTION, RECURRENT))
