"""Llama: grouped-query attention with RoPE, and SwiGLU. Qwen2 adds biases to Q, K and V; Qwen3 norms Q and K."""

from dataclasses import dataclass

from outrider.circuit import FORWARD, LOGITS, Circuit, CircuitBuilder, Value, Weights
from outrider.models.config import Config
from outrider.models.decoder import ATTENTION, MODEL, Decoder, read_decoder
from outrider.models.feed_forward import SILU, mlp
from outrider.models.rope import read_rotary


@dataclass(frozen=True)
class _Variant:
    family: str
    default_context: int
    default_head_dim: int | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False


def build(config: Config) -> Circuit:
    bias, mlp_bias = config.flag("attention_bias", False), config.flag("mlp_bias", False)
    return _build(config, _Variant("Llama", 2048, qkv_bias=bias, output_bias=bias, mlp_bias=mlp_bias))


def build_qwen2(config: Config) -> Circuit:
    return _build(config, _Variant("Qwen2", 32768, qkv_bias=True))


def build_qwen3(config: Config) -> Circuit:
    bias = config.flag("attention_bias", False)
    return _build(config, _Variant("Qwen3", 32768, 128, qkv_bias=bias, output_bias=bias, qk_norm=True))


def _build(config: Config, variant: _Variant) -> Circuit:
    d = read_decoder(config, tied=config.flag("tie_word_embeddings", False), head_dim=variant.default_head_dim)
    rotary = read_rotary(config, d.head_dim, config.count("max_position_embeddings", variant.default_context))
    mlp_width = config.count("intermediate_size")
    config.text("hidden_act", "silu", among=SILU)
    config.per_layer("layer_types", [ATTENTION] * d.layers, among=(ATTENTION,))

    c = CircuitBuilder()
    angles = c.rope_angles(rotary.frequencies, rotary.gain)
    x = d.embed(c)
    for index in range(d.layers):
        w = MODEL["layers"][index]
        x = c.add(x, _attention(c, c.rms_norm(x, w["input_layernorm"], d.eps), angles, w["self_attn"], d, variant))
        y = c.rms_norm(x, w["post_attention_layernorm"], d.eps)
        x = c.add(x, mlp(c, y, w["mlp"], mlp_width, bias=variant.mlp_bias))
    forward = c.graph(c.rms_norm(x, MODEL["norm"], d.eps))
    return Circuit(variant.family, rotary.max_context, {FORWARD: forward, LOGITS: d.lm_head(c)}, aliases=d.aliases)


def _attention(c: CircuitBuilder, x: Value, angles: Value, w: Weights, d: Decoder, variant: _Variant) -> Value:
    q = c.linear(x, w["q_proj"], d.heads * d.head_dim, bias=variant.qkv_bias)
    k = c.linear(x, w["k_proj"], d.kv_heads * d.head_dim, bias=variant.qkv_bias)
    v = c.linear(x, w["v_proj"], d.kv_heads * d.head_dim, bias=variant.qkv_bias)
    if variant.qk_norm:
        q, k = c.rms_norm(q, w["q_norm"], d.eps, group=d.head_dim), c.rms_norm(k, w["k_norm"], d.eps, group=d.head_dim)
    q, k = c.rope(q, angles, d.head_dim), c.rope(k, angles, d.head_dim)
    y = c.attention(q, k, v, d.head_dim, layer=w, storage="kv_cache_dtype")
    return c.linear(y, w["o_proj"], d.width, bias=variant.output_bias)
