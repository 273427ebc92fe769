"""Llama: grouped-query attention with RoPE, and SwiGLU."""

from outrider.circuit import Circuit, CircuitBuilder, Value, Weights
from outrider.models.config import Config
from outrider.models.decoder import MODEL, Decoder, read_decoder
from outrider.models.rope import read_rotary


def build(config: Config) -> Circuit:
    d = read_decoder(config, tied=config.flag("tie_word_embeddings", False))
    rotary = read_rotary(config, d.head_dim, config.count("max_position_embeddings", 2048))
    mlp_bias = config.flag("mlp_bias", False)

    c = CircuitBuilder()
    angles = c.rope_angles(rotary.frequencies, rotary.gain)
    x = d.embed(c)
    for index in range(d.layers):
        w = MODEL["layers"][index]
        x = c.add(x, _attention(c, c.rms_norm(x, w["input_layernorm"], d.eps), angles, w["self_attn"], d))
        x = c.add(x, d.swiglu(c, c.rms_norm(x, w["post_attention_layernorm"], d.eps), w["mlp"], bias=mlp_bias))
    forward = c.entry(c.rms_norm(x, MODEL["norm"], d.eps))
    return Circuit("Llama", rotary.max_context, forward, d.lm_head(c), aliases=d.aliases)


def _attention(c: CircuitBuilder, x: Value, angles: Value, w: Weights, d: Decoder) -> Value:
    q = c.linear(x, w["q_proj"], d.heads * d.head_dim, bias=d.attention_bias)
    k = c.linear(x, w["k_proj"], d.kv_heads * d.head_dim, bias=d.attention_bias)
    v = c.linear(x, w["v_proj"], d.kv_heads * d.head_dim, bias=d.attention_bias)
    q, k = c.rope(q, angles, d.head_dim), c.rope(k, angles, d.head_dim)
    y = c.attention(q, k, v, d.head_dim, layer=w, storage="kv_cache_dtype")
    return c.linear(y, w["o_proj"], d.width, bias=d.attention_bias)
