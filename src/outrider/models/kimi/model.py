"""Kimi Linear: delta layers with a decay per channel (KDA), latent attention with no RoPE (MLA), and experts.

Kimi K3 is the same with more settings on: attention residuals, experts in a narrower space, gates, and `situ`.
"""

from dataclasses import replace

from outrider.circuit import Circuit, CircuitBuilder, Value, Weight, Weights, ops
from outrider.models.config import Config
from outrider.models.kimi import settings
from outrider.models.kimi.settings import Kda, Moe
from outrider.models.layers.decoder import ATTENTION, MODEL, Decoder, read_decoder, read_text_config
from outrider.models.layers.feed_forward import mlp, router

_L2_EPS = 1e-6


def build(outer: Config) -> Circuit:
    config, tied = read_text_config(outer)
    d = replace(read_decoder(config, tied=tied), eps=config.number("rms_norm_eps", 1e-5))
    kda, mla = settings.read_kda(config), settings.read_mla(config)
    activation = settings.read_activation(config, "situ" if outer.get("model_type") == "kimi_k3" else "silu")
    kinds, sparse = settings.read_layer_kinds(config, d.layers), settings.read_sparse_layers(config, d.layers)
    block_layers = settings.read_block_layers(config)

    c = CircuitBuilder()
    blocks: list[Value] = []  # with attention residuals: the embedding, then the sum of each finished block's outputs

    def read(x: Value, w: Weights) -> Value:
        return _attend_to_residuals(c, [*blocks, x], w, d) if block_layers else x

    x = d.embed(c)
    for index in range(d.layers):
        if not block_layers:
            c.begin_layer(x)
        w = MODEL["layers"][index]
        y = c.rms_norm(read(x, w["self_attention_res"]), w["input_layernorm"], d.eps)
        mixer = w["self_attn"]
        y = mla.build(c, y, None, mixer, d) if kinds[index] == ATTENTION else _kda(c, y, mixer, d, kda)
        if block_layers and index % block_layers == 0:
            blocks.append(x)
            x = y
        else:
            x = c.add(x, y)
        y = c.rms_norm(read(x, w["mlp_res"]), w["post_attention_layernorm"], d.eps)
        if sparse[index]:
            x = c.add(x, _moe(c, y, w["block_sparse_moe"], d, settings.read_moe(config), activation))
        else:
            x = c.add(x, mlp(c, y, w["mlp"], config.count("intermediate_size"), activation=activation))
    forward = c.graph(c.rms_norm(read(x, MODEL["output_attn_res"]), MODEL["norm"], d.eps))

    # transformers saves a dense layer's MLP under the experts' name.
    dense = [MODEL["layers"][index] for index in range(d.layers) if not sparse[index]]
    renamed = [(f"{w['mlp'].path}.", f"{w['block_sparse_moe'].path}.") for w in dense]
    aliases = (("", "language_model."), *renamed, *d.aliases)
    max_context = config.count(config.first_present("max_position_embeddings", "model_max_length"), 1 << 20)
    return Circuit("Kimi K3" if block_layers else "Kimi Linear", max_context, forward, d.lm_head(c), aliases=aliases)


def _attend_to_residuals(c: CircuitBuilder, residuals: list[Value], w: Weights, d: Decoder) -> Value:
    def weight(part: str, *shape: int) -> Weight:
        return Weight(f"{w.path}_{part}.weight", shape).or_stored_as(w.tensor(f"{part}_weight", *shape))

    return c.mix(residuals, weight("norm", d.hidden_size), weight("proj", 1, d.hidden_size), d.eps)


def _kda(c: CircuitBuilder, x: Value, w: Weights, d: Decoder, s: Kda) -> Value:
    width = s.heads * s.head_dim

    def low_rank(name: str) -> Value:
        return c.linear(c.linear(x, w[f"{name}_a_proj"], s.head_dim), w[f"{name}_b_proj"], width)

    q, k, v = (
        c.causal_conv(c.linear(x, w[f"{name}_proj"], width), w[f"{name}_conv1d"], s.conv_kernel) for name in "qkv"
    )
    q, k = c.l2_norm(q, s.head_dim, _L2_EPS, gain=s.head_dim**-0.5), c.l2_norm(k, s.head_dim, _L2_EPS)
    padded_a_log = w.tensor("A_log", max(s.heads, s.head_dim), rows=(range(s.heads),))  # as K3 is published
    a_log = w.tensor("A_log", s.heads).or_stored_as(w.tensor("A_log", 1, 1, s.heads, 1), padded_a_log)
    decay = c.decay(low_rank("f"), a_log, w.tensor("dt_bias", width), s.gate_lower_bound)
    beta = c.sigmoid(c.linear(x, w["b_proj"], s.heads))
    y = c.delta_rule(q, k, v, decay, beta, s.head_dim, layer=w, storage="ssm_h_storage")
    y = c.rms_norm(y, w["o_norm"], d.eps, group=s.head_dim)
    gate = c.linear(x, w["g_proj"], width) if s.full_rank_gate else low_rank("g")
    return c.linear(c.sigmoid_gate(gate, y), w["o_proj"], d.hidden_size)


def _moe(c: CircuitBuilder, x: Value, w: Weights, d: Decoder, s: Moe, activation: ops.Situ | None) -> Value:
    bias = w["gate"].tensor("e_score_correction_bias", s.experts.num_experts)
    bias = bias.or_stored_as(w.tensor("e_score_correction_bias", s.experts.num_experts))
    routes = c.route(router(c, x, w["gate"], s.experts.num_experts), s.route, bias)
    y = c.linear(x, w["routed_expert_down_proj"], s.latent_dim) if s.latent_dim else x
    y = c.experts(y, routes, s.experts.op(w["experts"], ("w1", "w3", "w2"), y.width, activation))
    if s.latent_dim:
        y = c.rms_norm(y, w["routed_expert_norm"], d.eps) if s.latent_norm else y
        y = c.linear(y, w["routed_expert_up_proj"], d.hidden_size)
    if s.shared_experts:
        shared_width = s.shared_experts * s.experts.intermediate_size
        y = c.add(y, mlp(c, x, w["shared_experts"], shared_width, activation=activation))
    return y
