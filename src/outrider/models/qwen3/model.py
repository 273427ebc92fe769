"""Qwen3's circuit: Llama's, with a norm on Q and K."""

from outrider.circuit import Circuit
from outrider.models.config import Config
from outrider.models.layers.attention import Attention
from outrider.models.layers.decoder import read_decoder
from outrider.models.layers.feed_forward import Mlp
from outrider.models.layers.transformer import build_transformer


def build(config: Config) -> Circuit:
    d = read_decoder(config, head_dim=128)
    attention = Attention(qkv_bias=d.attention_bias, output_bias=d.attention_bias, qk_norm=True)
    return build_transformer("Qwen3", config, d, attention, [Mlp.read(config)] * d.layers, default_context=32768)
