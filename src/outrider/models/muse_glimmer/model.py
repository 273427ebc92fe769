"""Muse Glimmer: gated attention, with a window and RoPE in three layers of four, and norms around each block."""

from functools import partial

from outrider.circuit import Circuit, CircuitBuilder, Value, Weights
from outrider.models.config import Config
from outrider.models.layers.attention import project_qkv, store_kv
from outrider.models.layers.decoder import ATTENTION, MODEL, NESTED, Decoder, read_decoder, read_text_config
from outrider.models.layers.feed_forward import SILU, mlp
from outrider.models.layers.rope import read_rotary, rope_settings
from outrider.models.layers.windows import SLIDING, Window, read_layer_types, read_windows


def build(outer: Config) -> Circuit:
    config, tied = read_text_config(outer)
    config = config.with_defaults(num_key_value_heads=2, rms_norm_eps=1e-5, sliding_window=2048)
    config.text("hidden_activation", "silu", among=SILU)
    d = read_decoder(config, head_dim=128, tied=tied)
    rotary = read_rotary(config, d.head_dim, config.count("max_position_embeddings", 131072))
    default = [SLIDING if (d.layers - 1 - index) % 4 else ATTENTION for index in range(d.layers)]
    windows = read_windows(config, read_layer_types(config, default), rotary.max_context)
    has_rope, gain = _read_rope_layers(config, default), config.number("qk_scale_factor", 3.87)

    c = CircuitBuilder()
    before = partial(c.rms_norm, eps=d.eps, one_plus=True)
    after = partial(c.rms_norm, eps=config.number("post_norm_eps", 1e-8), one_plus=True)
    angles = c.rope_angles(rotary.frequencies, rotary.attention_factor)
    x = c.unit_norm(d.embed(c), d.eps)
    for index, window in enumerate(windows):
        c.begin_layer(x)
        w = MODEL["layers"][index]
        y = before(x, w["input_layernorm"])
        y = _attention(c, y, angles if has_rope[index] else None, w["self_attn"], d, window, gain)
        x = c.add(x, after(y, w["post_attention_layernorm"]))
        y = mlp(c, before(x, w["pre_feedforward_layernorm"]), w["mlp"], config.count("intermediate_size"))
        x = c.add(x, after(y, w["post_feedforward_layernorm"]))
    forward = c.graph(c.rms_norm(x, MODEL["norm"], d.eps))  # the one norm that scales by its weight alone
    cap = config.number("final_logit_softcapping", 20.0)
    logits = d.lm_head(c, gain=config.number("output_multiplier", 26**-0.5), cap=cap)
    return Circuit("Muse Glimmer", rotary.max_context, forward, logits, aliases=(*NESTED, *d.aliases))


def _attention(
    c: CircuitBuilder, x: Value, angles: Value | None, w: Weights, d: Decoder, window: Window, gain: float
) -> Value:
    q, k, v = project_qkv(c, x, w, d, bias=d.attention_bias)
    q, k = c.unit_norm(q, d.eps, group=d.head_dim, gain=gain), c.unit_norm(k, d.eps, group=d.head_dim)
    if angles:
        q, k = c.rope(q, angles, d.head_dim), c.rope(k, angles, d.head_dim)
    y = c.attend(q, store_kv(c, k, v, d.head_dim, w, window))
    y = c.sigmoid_gate(c.linear(x, w["gate_proj"], y.width), y)
    return c.linear(y, w["o_proj"], d.hidden_size, bias=d.attention_bias)


def _read_rope_layers(config: Config, default_kinds: list[str]) -> list[bool]:
    """Whether each layer has RoPE."""
    if config.get("layer_rope_theta") is None:
        return [kind == SLIDING for kind in default_kinds]
    bases, theta = config.numbers("layer_rope_theta"), rope_settings(config).number("rope_theta", 10_000.0)
    if len(bases) != len(default_kinds) or set(bases) - {0, theta}:
        raise config.bad("layer_rope_theta", f"a list with 0 or rope_theta for each of the {len(default_kinds)} layers")
    return [base != 0 for base in bases]
