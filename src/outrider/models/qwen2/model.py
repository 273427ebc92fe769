"""Qwen2's circuit: Llama's, with biases on Q, K and V."""

from outrider.circuit import Circuit
from outrider.models.config import Config
from outrider.models.layers.attention import Attention
from outrider.models.layers.decoder import read_decoder
from outrider.models.layers.feed_forward import Mlp
from outrider.models.layers.transformer import build_transformer


def build(config: Config) -> Circuit:
    d = read_decoder(config)
    attention = Attention(qkv_bias=True)
    return build_transformer("Qwen2", config, d, attention, [Mlp.read(config)] * d.layers, default_context=32768)
