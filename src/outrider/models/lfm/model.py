"""LFM2 and LFM3: gated short convolutions, with attention in a few layers.

LFM2 may have experts. LFM3 has windows, a gate for each head of attention, and a norm after each block.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from outrider.circuit import Circuit, CircuitBuilder, Value, Weights, ops
from outrider.models.config import Config
from outrider.models.layers.attention import project_qkv, store_kv
from outrider.models.layers.decoder import ATTENTION, MODEL, Decoder, project_parts, read_decoder
from outrider.models.layers.feed_forward import Experts, FeedForward, router
from outrider.models.layers.rope import Rotary, read_layer_rotary, read_rotary
from outrider.models.layers.windows import SLIDING, Window, read_windows

CONV = "conv"  # in layer_types
_CONTEXT = 128_000
_LFM3_ROPE = {
    SLIDING: {"rope_theta": 1e4},
    ATTENTION: {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 1e6},
}


@dataclass(frozen=True)
class _Attention:
    """Grouped-query attention with normed queries and keys. The generations name its modules differently."""

    q_norm: str
    k_norm: str
    output: str
    bias: bool = False
    gated: bool = False

    def build(self, c: CircuitBuilder, x: Value, angles: Value, w: Weights, d: Decoder, window: Window) -> Value:
        q, k, v = project_qkv(c, x, w, d, bias=self.bias)
        q = c.rope(c.rms_norm(q, w[self.q_norm], d.eps, group=d.head_dim), angles, d.head_dim)
        k = c.rope(c.rms_norm(k, w[self.k_norm], d.eps, group=d.head_dim), angles, d.head_dim)
        y = c.attend(q, store_kv(c, k, v, d.head_dim, w, window))
        if self.gated:
            stored = w["gate_proj"].tensor("weight", d.heads, x.width)  # transformers calls it g_proj
            gate = c.project(x, stored.or_stored_as(w["g_proj"].tensor("weight", d.heads, x.width)))
            y = c.mul(y, c.sigmoid(gate))
        return c.linear(y, w[self.output], d.hidden_size, bias=self.bias)


@dataclass(frozen=True)
class _Mlp:
    """SwiGLU."""

    width: int

    def build(self, c: CircuitBuilder, x: Value, w: Weights) -> Value:
        gate, up = c.linear(x, w["w1"], self.width), c.linear(x, w["w3"], self.width)
        return c.linear(c.silu_gate(gate, up), w["w2"], x.width)


@dataclass(frozen=True)
class _Moe:
    """SwiGLU experts, chosen by a sigmoid with or without a bias."""

    experts: Experts
    route: ops.Route
    biased: bool

    def build(self, c: CircuitBuilder, x: Value, w: Weights) -> Value:
        count = self.experts.num_experts
        bias = w.tensor("expert_bias", count) if self.biased else None
        routes = c.route(router(c, x, w["gate"], count), self.route, bias)
        return c.experts(x, routes, self.experts.op(w["experts"], ("w1", "w3", "w2"), x.width, None))


def build_lfm2(config: Config) -> Circuit:
    d = _read_decoder(config.with_defaults(num_key_value_heads=8))
    return _build_lfm2("LFM2", config, d, [_Mlp(_read_mlp_width(config))] * d.layers)


def build_lfm2_moe(config: Config) -> Circuit:
    config = config.with_defaults(num_key_value_heads=8, num_experts_per_tok=4)
    d, experts = _read_decoder(config), Experts.read(config, "num_experts", "num_experts_per_tok")
    normalised, gain = config.flag("norm_topk_prob", True), config.number("routed_scaling_factor", 1.0)
    route = ops.Route(experts.top_k, sigmoid=True, normalised=normalised, gain=gain, eps=1e-6)
    moe = _Moe(experts, route, config.flag("use_expert_bias", True))
    dense = config.count("num_dense_layers", 2, least=0)
    blocks: list[FeedForward] = [_Mlp(config.count("intermediate_size")) if i < dense else moe for i in range(d.layers)]
    return _build_lfm2("LFM2-MoE", config, d, blocks)


def build_lfm3(config: Config) -> Circuit:
    config = config.with_defaults(num_key_value_heads=4, head_dim=128, conv_L_cache=7, sliding_window=256)
    config = config.with_values(rope_parameters=_read_lfm3_ropes(config))
    d, context = _read_decoder(config), config.count("max_position_embeddings", _CONTEXT)
    default = [(SLIDING if index else CONV, CONV, ATTENTION, CONV)[index % 4] for index in range(d.layers)]
    kinds = config.per_layer("layer_types", default, among=(CONV, ATTENTION, SLIDING))
    rotaries = {kind: read_layer_rotary(config, kind, d.head_dim, context) for kind in kinds if kind != CONV}
    attention = _Attention("q_norm", "k_norm", "o_proj", d.attention_bias, config.flag("use_attention_gate", True))
    blocks, sandwiched = [_Mlp(config.count("intermediate_size"))] * d.layers, config.flag("use_sandwich_norm", True)
    return _build("LFM3", config, d, kinds, rotaries, attention, blocks, sandwiched=sandwiched)


def _build_lfm2(name: str, config: Config, d: Decoder, feed_forwards: Sequence[FeedForward]) -> Circuit:
    listed = config.get("full_attn_idxs") is not None
    attending = config.indices("full_attn_idxs", range(d.layers)) if listed else range(d.layers)
    default = [ATTENTION if index in attending else CONV for index in range(d.layers)]
    kinds = config.per_layer("layer_types", default, among=(CONV, ATTENTION))
    context = config.count("max_position_embeddings", _CONTEXT)
    rotaries = {ATTENTION: read_rotary(config.with_defaults(rope_theta=1e6), d.head_dim, context)}
    return _build(name, config, d, kinds, rotaries, _Attention("q_layernorm", "k_layernorm", "out_proj"), feed_forwards)


def _build(
    name: str,
    config: Config,
    d: Decoder,
    kinds: Sequence[str],
    rotaries: Mapping[str, Rotary],
    attention: _Attention,
    feed_forwards: Sequence[FeedForward],
    *,
    sandwiched: bool = False,
) -> Circuit:
    if set(kinds) == {CONV}:
        raise config.bad("layer_types", "a list with attention in at least one layer")
    context = min(rotary.max_context for rotary in rotaries.values())
    taps, has_bias = config.count("conv_L_cache", 3, least=2), config.flag("conv_bias", False)

    c = CircuitBuilder()
    norm = partial(c.rms_norm, eps=d.eps)
    angles = {kind: c.rope_angles(rotary.frequencies, rotary.attention_factor) for kind, rotary in rotaries.items()}
    x = d.embed(c)
    for index, window in enumerate(read_windows(config, kinds, context)):
        c.begin_layer(x)
        w = MODEL["layers"][index]
        y = norm(x, w["operator_norm"])
        if kinds[index] == CONV:
            y = _short_conv(c, y, w["conv"], taps, has_bias)
        else:
            y = attention.build(c, y, angles[kinds[index]], w["self_attn"], d, window)
        x = c.add(x, norm(y, w["post_operator_norm"]) if sandwiched else y)
        y = feed_forwards[index].build(c, norm(x, w["ffn_norm"]), w["feed_forward"])
        x = c.add(x, norm(y, w["post_ffn_norm"]) if sandwiched else y)
    return Circuit(name, context, c.graph(norm(x, MODEL["embedding_norm"])), d.lm_head(c), aliases=d.aliases)


def _short_conv(c: CircuitBuilder, x: Value, w: Weights, taps: int, bias: bool) -> Value:
    """A convolution with one gate before it and one after."""
    before, after, y = project_parts(c, x, w["in_proj"], x.width, x.width, x.width, bias=bias)
    y = c.causal_conv(c.mul(before, y), w["conv"], taps, bias=bias, silu=False)
    return c.linear(c.mul(after, y), w["out_proj"], x.width, bias=bias)


def _read_decoder(config: Config) -> Decoder:
    tied = config.flag(config.first_present("tie_embedding", "tie_word_embeddings"), True)
    return read_decoder(config.with_values(rms_norm_eps=config.number("norm_eps", 1e-5)), tied=tied)


def _read_lfm3_ropes(config: Config) -> dict[str, object]:
    """RoPE by type of layer. As published, a default RoPE with a partial_rotary_factor is a proportional one."""
    sections = config.with_values(rope_parameters=config.get("rope_parameters", _LFM3_ROPE)).section("rope_parameters")
    ropes = dict(sections.values)
    for kind in (ATTENTION, SLIDING):
        rope = sections.section(kind)
        if rope.get("partial_rotary_factor") and rope.get(rope.first_present("rope_type", "type")) in (None, "default"):
            ropes[kind] = {**rope.values, "rope_type": "proportional"}
    return ropes


def _read_mlp_width(config: Config) -> int:
    """LFM2's config gives the width of an MLP with no gate, which is then cut to as many parameters and rounded."""
    width = config.count(config.first_present("block_ff_dim", "intermediate_size"))
    if not config.flag("block_auto_adjust_ff_dim", True):
        return width
    width, config = max(1, 2 * width // 3), config.with_defaults(block_ffn_dim_multiplier=1.0)
    if config.get("block_ffn_dim_multiplier") is None:
        return width
    step = config.count("block_multiple_of", 256)
    return max(1, -(-int(config.number("block_ffn_dim_multiplier") * width) // step)) * step
