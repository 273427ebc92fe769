"""Gemma 4: windows in most layers, a norm before and after each block, and GELU.

The small models add an embedding to each layer, and their last layers read the keys and values of earlier ones. The
large ones may use a key as its value, and have experts beside the MLP.
"""

from functools import partial

from outrider.circuit import Circuit, CircuitBuilder, Role, Value, Weight, Weights, ops
from outrider.models.config import Config
from outrider.models.gemma4.settings import Layer, read_layers
from outrider.models.layers.attention import store_kv
from outrider.models.layers.decoder import MODEL, NESTED, Decoder, read_decoder, read_logit_cap, read_text_config
from outrider.models.layers.feed_forward import GELU, Experts, mlp, router
from outrider.models.layers.windows import SLIDING


def build(outer: Config) -> Circuit:
    config, tied = read_text_config(outer, tied=True)
    return _build(config.with_defaults(sliding_window=512, hidden_size_per_layer_input=256), tied)


def build_unified(outer: Config) -> Circuit:
    """The circuit of the models that have no towers for images and sound, and no experts or layers' embeddings."""
    config, tied = read_text_config(outer, tied=True)
    config.refuse("enable_moe_block", "experts in a unified model")
    config.refuse("hidden_size_per_layer_input", "an embedding per layer in a unified model")
    config = config.with_defaults(sliding_window=1024, max_position_embeddings=262144)
    return _build(config.with_defaults(use_bidirectional_attention="vision"), tied)


def _build(config: Config, tied: bool) -> Circuit:
    config.text("hidden_activation", GELU[0], among=GELU)
    sees_ahead = config.get("use_bidirectional_attention") == "vision"  # an image's tokens do, in layers with a window
    if sees_ahead:
        config = config.with_values(use_bidirectional_attention=False)
    d = read_decoder(config.with_defaults(num_key_value_heads=4), head_dim=256, tied=tied)
    layers, has_experts = read_layers(config, d), config.flag("enable_moe_block", False)

    c = CircuitBuilder()
    norm = partial(c.rms_norm, eps=d.eps)
    rotaries = {layer.kind: layer.rotary for layer in layers}
    angles = {kind: c.rope_angles(rotary.frequencies, rotary.attention_factor) for kind, rotary in rotaries.items()}
    x = c.scale(d.embed(c), d.hidden_size**0.5)
    layer_inputs, kv = _layer_inputs(c, x, config, d), {}
    for index, layer in enumerate(layers):
        c.begin_layer(x)
        w = MODEL["layers"][index]
        y = norm(x, w["input_layernorm"])
        if not layer.shares_kv:
            kv[layer.kind] = _keys_and_values(c, y, angles[layer.kind], w["self_attn"], d, layer)
        q = _queries(c, y, angles[layer.kind], w["self_attn"], d, layer)
        y = c.attend(q, kv[layer.kind], scale=1.0, bidirectional=sees_ahead and layer.kind == SLIDING)
        y = c.linear(y, w["self_attn"]["o_proj"], d.hidden_size, bias=d.attention_bias)
        x = c.add(x, norm(y, w["post_attention_layernorm"]))

        y = mlp(c, norm(x, w["pre_feedforward_layernorm"]), w["mlp"], layer.mlp_width, activation=ops.Gelu())
        if has_experts:
            routed = _moe(c, x, w, d, Experts.read(config, "num_experts", "top_k_experts"))
            y = c.add(norm(y, w["post_feedforward_layernorm_1"]), norm(routed, w["post_feedforward_layernorm_2"]))
        x = c.add(x, norm(y, w["post_feedforward_layernorm"]))

        if layer_inputs:
            own = layer_inputs[index]
            y = c.glu(c.linear(x, w["per_layer_input_gate"], own.width), own, ops.Gelu())
            x = c.add(x, norm(c.linear(y, w["per_layer_projection"], d.hidden_size), w["post_per_layer_input_norm"]))
        x = c.mul(x, c.constant(w.tensor("layer_scalar", 1)))
    forward, logits = c.graph(norm(x, MODEL["norm"])), d.lm_head(c, cap=read_logit_cap(config))
    context = min(rotary.max_context for rotary in rotaries.values())
    return Circuit("Gemma 4", context, forward, logits, aliases=(*NESTED, *d.aliases))


def _layer_inputs(c: CircuitBuilder, embedded: Value, config: Config, d: Decoder) -> list[Value]:
    """Each layer's own embedding of the token: a row of a second table, and a projection of the first's."""
    width = config.count("hidden_size_per_layer_input", 0, least=0, most=1 << 14)
    if not width:
        return []
    shape = (config.count("vocab_size_per_layer_input", 262144, least=d.vocab_size), d.layers * width)
    own = c.scale(c.embed(Weight("model.embed_tokens_per_layer.weight", shape, role=Role.VOCABULARY)), width**0.5)
    projected = c.scale(c.linear(embedded, MODEL["per_layer_model_projection"], own.width), d.hidden_size**-0.5)
    projected = c.rms_norm(projected, MODEL["per_layer_projection_norm"], d.eps, group=width)
    return c.split(c.scale(c.add(projected, own), 0.5**0.5), *[width] * d.layers)


def _keys_and_values(c: CircuitBuilder, x: Value, angles: Value, w: Weights, d: Decoder, layer: Layer) -> Value:
    dim = layer.head_dim
    k = c.linear(x, w["k_proj"], layer.kv_heads * dim, bias=d.attention_bias)
    v = k if layer.k_is_v else c.linear(x, w["v_proj"], k.width, bias=d.attention_bias)
    k = c.rope(c.rms_norm(k, w["k_norm"], d.eps, group=dim), angles, dim)
    return store_kv(c, k, c.unit_norm(v, d.eps, group=dim), dim, w, layer.window)


def _queries(c: CircuitBuilder, x: Value, angles: Value, w: Weights, d: Decoder, layer: Layer) -> Value:
    q = c.linear(x, w["q_proj"], d.heads * layer.head_dim, bias=d.attention_bias)
    return c.rope(c.rms_norm(q, w["q_norm"], d.eps, group=layer.head_dim), angles, layer.head_dim)


def _moe(c: CircuitBuilder, x: Value, w: Weights, d: Decoder, experts: Experts) -> Value:
    """The router and the experts each have their own norm of the residual stream."""
    y = c.mul(c.unit_norm(x, d.eps, gain=x.width**-0.5), c.constant(w["router"].tensor("scale", x.width)))
    routes = c.route(
        router(c, y, w["router"]["proj"], experts.num_experts),
        ops.Route(experts.top_k, sigmoid=False, normalised=True, gain=1.0),
        scales=w["router"].tensor("per_expert_scale", experts.num_experts),
    )
    op = experts.op(w["experts"], ("gate_proj", "up_proj", "down_proj"), x.width, ops.Gelu())
    return c.experts(c.rms_norm(x, w["pre_feedforward_layernorm_2"], d.eps), routes, op)
