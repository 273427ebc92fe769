"""Gemma 3: windows in five layers of six, a norm before and after each block, and GELU."""

from dataclasses import replace
from functools import partial

from outrider.circuit import Circuit, CircuitBuilder, ops
from outrider.models.config import Config
from outrider.models.layers.attention import Attention
from outrider.models.layers.decoder import ATTENTION, MODEL, NESTED, read_decoder, read_logit_cap, read_text_config
from outrider.models.layers.feed_forward import GELU, mlp
from outrider.models.layers.rope import read_layer_rotary
from outrider.models.layers.windows import SLIDING, full_every, read_layer_types, read_windows

# The larger models' configs leave out whatever equals these.
_DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "sliding_window": 4096,
}


def build(outer: Config) -> Circuit:
    config, tied = read_text_config(outer, tied=True)
    config = _with_rope_by_layer(config.with_defaults(**_DEFAULTS))
    config.text("hidden_activation", GELU[0], among=GELU)
    config.refuse("attn_logit_softcapping", "a soft cap on attention's scores")
    d, context = read_decoder(config, head_dim=256, tied=tied), config.count("max_position_embeddings", 131072)
    kinds = read_layer_types(config, full_every(config.count("sliding_window_pattern", 6), d.layers))
    rotaries = {kind: read_layer_rotary(config, kind, d.head_dim, context) for kind in dict.fromkeys(kinds)}
    context = min(rotary.max_context for rotary in rotaries.values())
    scale = config.number("query_pre_attn_scalar", 256) ** -0.5
    attention = Attention(d.attention_bias, d.attention_bias, qk_norm=True, one_plus=True, scale=scale)

    c = CircuitBuilder()
    norm = partial(c.rms_norm, eps=d.eps, one_plus=True)
    angles = {kind: c.rope_angles(rotary.frequencies, rotary.attention_factor) for kind, rotary in rotaries.items()}
    x = c.scale(d.embed(c), d.hidden_size**0.5)
    for index, window in enumerate(read_windows(config, kinds, context)):
        c.begin_layer(x)
        w = MODEL["layers"][index]
        y = norm(x, w["input_layernorm"])
        y = replace(attention, window=window).build(c, y, angles[kinds[index]], w["self_attn"], d)
        x = c.add(x, norm(y, w["post_attention_layernorm"]))
        y = norm(x, w["pre_feedforward_layernorm"])
        y = mlp(c, y, w["mlp"], config.count("intermediate_size"), activation=ops.Gelu())
        x = c.add(x, norm(y, w["post_feedforward_layernorm"]))
    forward, logits = c.graph(norm(x, MODEL["norm"])), d.lm_head(c, cap=read_logit_cap(config))
    return Circuit("Gemma 3", context, forward, logits, aliases=(*NESTED, *d.aliases))


def _with_rope_by_layer(config: Config) -> Config:
    """Older configs have two bases at the top level, and a scaling that is only for the layers with no window."""
    sections = config.section("rope_parameters")
    full = {"rope_theta": config.number("rope_theta", 1e6), **sections.section(ATTENTION).values}
    sliding = {"rope_theta": config.number("rope_local_base_freq", 1e4), **sections.section(SLIDING).values}
    scaling = config.section("rope_scaling").values
    return config.with_values(rope_parameters={ATTENTION: {**full, **scaling}, SLIDING: sliding})
