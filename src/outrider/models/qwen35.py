"""Dense Qwen3.5: Gated DeltaNet layers, with a gated attention layer after every few, and an MTP head."""

from dataclasses import dataclass

from outrider.circuit import Circuit, CircuitBuilder, Value, Weights
from outrider.models.config import Config
from outrider.models.decoder import MODEL, Decoder, read_decoder
from outrider.models.rope import read_rotary

_ATTENTION, _DELTA = "full_attention", "linear_attention"
_L2_EPS = 1e-6


@dataclass(frozen=True)
class _DeltaShape:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_taps: int


def build(outer: Config) -> Circuit:
    config = outer.section("text_config") if outer.get("text_config") else outer
    d = read_decoder(
        config, head_dim=256, tied=outer.flag("tie_word_embeddings", config.flag("tie_word_embeddings", False))
    )
    rotary = read_rotary(config, d.head_dim, config.count("max_position_embeddings", 32768), fraction=0.25)
    delta = _read_delta_shape(config)

    c = CircuitBuilder()
    angles = c.rope_angles(rotary.frequencies, rotary.gain)

    def layer(x: Value, w: Weights, kind: str, first_position: int = 0) -> Value:
        y = _norm(c, x, w["input_layernorm"], d)
        if kind == _ATTENTION:
            x = c.add(x, _gated_attention(c, y, angles, w["self_attn"], d, first_position))
        else:
            x = c.add(x, _gated_delta(c, y, w["linear_attn"], d, delta))
        return c.add(x, d.swiglu(c, _norm(c, x, w["post_attention_layernorm"], d), w["mlp"]))

    x = embedded = d.embed(c)
    for index, kind in enumerate(_read_layer_kinds(config, d.layers)):
        x = layer(x, MODEL["layers"][index], kind)
    forward = c.entry(_norm(c, x, MODEL["norm"], d))

    draft = None
    if config.count("mtp_num_hidden_layers", 0, least=0):
        w = Weights("mtp")  # position 0 has no hidden state before it, and so no row
        token = _norm(c, embedded, w["pre_fc_norm_embedding"], d)
        before = _norm(c, c.hidden(d.width), w["pre_fc_norm_hidden"], d)
        x = layer(c.linear(c.concat(token, before), w["fc"], d.width), w["layers"][0], _ATTENTION, first_position=1)
        draft = c.entry(_norm(c, x, w["norm"], d))

    aliases = (("model.", "model.language_model."), *d.aliases)  # as it is nested in a vision checkpoint
    return Circuit("Qwen3.5", rotary.max_context, forward, d.lm_head(c), draft, aliases)


def _norm(c: CircuitBuilder, x: Value, w: Weights, d: Decoder, group: int | None = None) -> Value:
    return c.rms_norm(x, w, d.eps, group=group, one_plus=True)


def _gated_attention(c: CircuitBuilder, x: Value, angles: Value, w: Weights, d: Decoder, first_position: int) -> Value:
    dim, bias = d.head_dim, d.attention_bias

    def half_of_q_proj(half: int) -> Value:  # it holds each head's query and gate side by side
        rows = tuple(range((2 * head + half) * dim, (2 * head + half + 1) * dim) for head in range(d.heads))
        return c.linear(x, w["q_proj"], 2 * d.heads * dim, bias=bias, rows=rows)

    q = c.rope(_norm(c, half_of_q_proj(0), w["q_norm"], d, dim), angles, dim)
    k = c.rope(_norm(c, c.linear(x, w["k_proj"], d.kv_heads * dim, bias=bias), w["k_norm"], d, dim), angles, dim)
    v = c.linear(x, w["v_proj"], d.kv_heads * dim, bias=bias)
    y = c.attention(q, k, v, dim, layer=w, storage="kv_cache_dtype", first_position=first_position)
    return c.linear(c.sigmoid_gate(half_of_q_proj(1), y), w["o_proj"], d.width, bias=bias)


def _gated_delta(c: CircuitBuilder, x: Value, w: Weights, d: Decoder, s: _DeltaShape) -> Value:
    keys, values = s.key_heads * s.key_dim, s.value_heads * s.value_dim
    qkv = c.causal_conv(c.linear(x, w["in_proj_qkv"], 2 * keys + values), w["conv1d"], s.conv_taps)
    q, k, v = c.split(qkv, keys, keys, values)
    q, k = c.l2_norm(q, s.key_dim, _L2_EPS, gain=s.key_dim**-0.5), c.l2_norm(k, s.key_dim, _L2_EPS)
    a = c.linear(x, w["in_proj_a"], s.value_heads)
    decay = c.softplus_decay(a, w.tensor("A_log", s.value_heads), w.tensor("dt_bias", s.value_heads))
    beta = c.sigmoid(c.linear(x, w["in_proj_b"], s.value_heads))
    y = c.delta_rule(q, k, v, decay, beta, s.key_dim, layer=w, storage="ssm_h_storage")
    y = c.rms_norm(y, w["norm"], d.eps, group=s.value_dim)  # the one norm that scales by its weight alone
    return c.linear(c.silu_gate(c.linear(x, w["in_proj_z"], values), y), w["out_proj"], d.width)


def _read_delta_shape(config: Config) -> _DeltaShape:
    value_heads = config.count("linear_num_value_heads", 32, most=4096)
    return _DeltaShape(
        key_heads=config.divisor("linear_num_key_heads", value_heads, 16),
        value_heads=value_heads,
        key_dim=config.count("linear_key_head_dim", 128, most=4096),
        value_dim=config.count("linear_value_head_dim", 128, most=4096),
        conv_taps=config.count("linear_conv_kernel_dim", 4, least=2),
    )


def _read_layer_kinds(config: Config, layers: int) -> list[str]:
    interval = config.count("full_attention_interval", 4)
    kinds = config.get("layer_types", [_DELTA if (index + 1) % interval else _ATTENTION for index in range(layers)])
    if not isinstance(kinds, list) or len(kinds) != layers or any(kind not in (_ATTENTION, _DELTA) for kind in kinds):
        raise config.bad("layer_types", f"a list with {_ATTENTION} or {_DELTA} for each of the {layers} layers")
    return kinds
