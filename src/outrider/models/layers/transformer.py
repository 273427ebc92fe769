"""The pre-norm transformer, as Llama has it: attention and then a feed-forward block in every layer."""

from collections.abc import Iterable, Sequence

from outrider.circuit import Circuit, CircuitBuilder, Value, Weights
from outrider.models.config import Config
from outrider.models.layers.attention import AttentionBlock
from outrider.models.layers.decoder import ATTENTION, MODEL, Decoder
from outrider.models.layers.feed_forward import SILU, FeedForward
from outrider.models.layers.rope import Rotary, read_rotary

Layer = tuple[AttentionBlock, FeedForward]


def build_transformer(
    name: str,
    config: Config,
    d: Decoder,
    attention: AttentionBlock,
    feed_forwards: Sequence[FeedForward],
    *,
    default_context: int,
) -> Circuit:
    """The circuit of a whole model, given a feed-forward block for each layer. `name` is the one that users see."""
    rotary = read_rotary(config, d.head_dim, config.count("max_position_embeddings", default_context))
    config.per_layer("layer_types", [ATTENTION] * d.layers, among=(ATTENTION,))
    return stack_layers(name, config, d, rotary, ((attention, feed_forward) for feed_forward in feed_forwards))


def stack_layers(name: str, config: Config, d: Decoder, rotary: Rotary, layers: Iterable[Layer]) -> Circuit:
    """As `build_transformer`, for a family that reads its own RoPE and kinds of layer."""
    config.text("hidden_act", "silu", among=SILU)
    c = CircuitBuilder()
    angles = c.rope_angles(rotary.frequencies, rotary.attention_factor)
    x = d.embed(c)
    for index, layer in enumerate(layers):
        c.begin_layer(x)
        x = build_layer(c, x, angles, MODEL["layers"][index], d, layer)
    forward = c.graph(c.rms_norm(x, MODEL["norm"], d.eps))
    return Circuit(name, rotary.max_context, forward, d.lm_head(c), aliases=d.aliases)


def build_layer(c: CircuitBuilder, x: Value, angles: Value, w: Weights, d: Decoder, layer: Layer) -> Value:
    attention, feed_forward = layer
    x = c.add(x, attention.build(c, c.rms_norm(x, w["input_layernorm"], d.eps), angles, w["self_attn"], d))
    return c.add(x, feed_forward.build(c, c.rms_norm(x, w["post_attention_layernorm"], d.eps), w["mlp"]))
