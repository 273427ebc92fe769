"""Granite: Llama's layout, with a fixed scale on the embedding, the scores, each block's output and the logits.

The hybrids have Mamba-2 in most layers and no RoPE, and may have experts beside the MLP.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from outrider.circuit import Circuit, CircuitBuilder, Value, Weights, ops
from outrider.models.config import Config
from outrider.models.layers.attention import Attention
from outrider.models.layers.decoder import ATTENTION, MODEL, RECURRENT, Decoder, read_decoder
from outrider.models.layers.feed_forward import SILU, Experts, Mlp, router
from outrider.models.layers.mamba import OLD_LAYER_TYPES, Mamba, read_step_limits
from outrider.models.layers.rope import read_rotary

# From transformers' names for a layer's experts to the published ones.
_PUBLISHED_MOE = {
    "experts.gate_up_proj": "input_linear.weight",
    "experts.down_proj": "output_linear.weight",
    "router.weight": "router.layer.weight",
}

_FeedForward = Callable[[CircuitBuilder, Value, Weights], Value]  # given the whole layer's module


def build_dense(config: Config) -> Circuit:
    d, mlp = read_decoder(config), Mlp.read(config, bias=config.flag("mlp_bias", False))
    kinds = config.per_layer("layer_types", [ATTENTION] * d.layers, among=(ATTENTION,))
    return _build(config, d, kinds, lambda c, x, w: mlp.build(c, x, w["mlp"]), has_rope=True)


def build_hybrid(config: Config) -> Circuit:
    d, key = read_decoder(config), config.first_present("layer_types", "layers_block_type")
    names = config.per_layer(key, [RECURRENT] * d.layers, among=(ATTENTION, RECURRENT, *OLD_LAYER_TYPES))
    kinds = [OLD_LAYER_TYPES.get(name, name) for name in names]
    if ATTENTION not in kinds:
        raise config.bad(key, "a list with attention in at least one layer")
    has_rope = config.text("position_embedding_type", "nope", among=("nope", "rope")) == "rope"
    has_experts = config.count("num_local_experts", 8, least=0)

    def feed_forward(c: CircuitBuilder, x: Value, w: Weights) -> Value:
        y = _shared_mlp(c, x, w["shared_mlp"], config.count("shared_intermediate_size", 1024))
        return c.add(_moe(c, x, w["block_sparse_moe"], config), y) if has_experts else y

    circuit = _build(config, d, kinds, feed_forward, has_rope=has_rope)
    blocks = [MODEL["layers"][index]["block_sparse_moe"].path for index in range(d.layers)]
    aliases = ((f"{block}.{name}", f"{block}.{other}") for block in blocks for name, other in _PUBLISHED_MOE.items())
    return replace(circuit, aliases=(*circuit.aliases, *aliases))


def _build(config: Config, d: Decoder, kinds: Sequence[str], feed_forward: _FeedForward, *, has_rope: bool) -> Circuit:
    config.text("hidden_act", "silu", among=SILU)
    context, gain = config.count("max_position_embeddings", 2048), config.number("residual_multiplier", 1.0)
    attention = Attention(d.attention_bias, d.attention_bias, scale=config.number("attention_multiplier", 1.0))

    c, angles = CircuitBuilder(), None
    if has_rope:
        rotary = read_rotary(config, d.head_dim, context)
        angles, context = c.rope_angles(rotary.frequencies, rotary.attention_factor), rotary.max_context
    x = c.scale(d.embed(c), config.number("embedding_multiplier", 1.0))
    for index, kind in enumerate(kinds):
        c.begin_layer(x)
        w = MODEL["layers"][index]
        y = c.rms_norm(x, w["input_layernorm"], d.eps)
        if kind == ATTENTION:
            y = attention.build(c, y, angles, w["self_attn"], d)
        else:
            y = _read_mamba(config, d).build(c, y, w["mamba"], d.eps)
        x = c.add(x, c.scale(y, gain))
        x = c.add(x, c.scale(feed_forward(c, c.rms_norm(x, w["post_attention_layernorm"], d.eps), w), gain))
    logits = d.lm_head(c, gain=1 / config.number("logits_scaling", 1.0))
    return Circuit("Granite", context, c.graph(c.rms_norm(x, MODEL["norm"], d.eps)), logits, aliases=d.aliases)


def _shared_mlp(c: CircuitBuilder, x: Value, w: Weights, width: int) -> Value:
    """SwiGLU. A checkpoint has gate and up in one tensor, and a GGUF file in two."""

    def half(name: str, first: int) -> Value:
        joined = w["input_linear"].tensor("weight", 2 * width, x.width, rows=(range(first, first + width),))
        return c.project(x, joined.or_stored_as(w[name].tensor("weight", width, x.width)))

    return c.linear(c.silu_gate(half("gate_proj", 0), half("up_proj", width)), w["output_linear"], x.width)


def _moe(c: CircuitBuilder, x: Value, w: Weights, config: Config) -> Value:
    count = config.count("num_local_experts", 8, most=1 << 16)
    top_k, width = config.count("num_experts_per_tok", 2, most=count), config.count("intermediate_size", most=1 << 18)
    routes = c.route(router(c, x, w["router"], count), ops.Route(top_k, sigmoid=False, normalised=True, gain=1.0))
    op = Experts(count, top_k, width).op(w["experts"], ("gate_proj", "up_proj", "down_proj"), x.width, None)
    return c.experts(x, routes, op)


def _read_mamba(config: Config, d: Decoder) -> Mamba:
    if config.get("mamba_d_head", "auto") == "auto":
        inner = config.count("mamba_expand", 2, most=64) * d.hidden_size
        config = config.with_values(mamba_d_head=inner // config.divisor("mamba_n_heads", inner, 128))
    heads = config.count("mamba_n_heads", 128, most=4096)
    return Mamba(
        heads=heads,
        head_dim=config.count("mamba_d_head", most=4096),
        groups=config.divisor("mamba_n_groups", heads, 1),
        state_dim=config.count("mamba_d_state", 256, most=4096),
        taps=config.count("mamba_d_conv", 4, least=2),
        conv_bias=config.flag("mamba_conv_bias", True),
        bias=config.flag("mamba_proj_bias", False),
        step_limits=read_step_limits(config),
    )
