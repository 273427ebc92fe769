"""Llama's circuit: grouped-query attention with RoPE, and SwiGLU."""

from dataclasses import replace

from outrider.circuit import Circuit
from outrider.models.config import Config
from outrider.models.layers.attention import Attention
from outrider.models.layers.decoder import read_decoder
from outrider.models.layers.feed_forward import Mlp
from outrider.models.layers.transformer import build_transformer


def build(config: Config) -> Circuit:
    d = read_decoder(config)
    attention = Attention(qkv_bias=d.attention_bias, output_bias=d.attention_bias)
    mlp = Mlp.read(config, bias=config.flag("mlp_bias", False))
    return build_transformer("Llama", config, d, attention, [mlp] * d.layers, default_context=2048)


def build_smolvlm(outer: Config) -> Circuit:
    config = outer.section("text_config")
    config.text("model_type", "llama", among=("llama",))
    circuit = build(config.with_values(tie_word_embeddings=outer.flag("tie_word_embeddings", False)))
    return replace(circuit, family="SmolVLM", aliases=(("model.", "model.text_model."), *circuit.aliases))
