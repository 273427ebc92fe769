"""The pre-norm transformer, as Llama has it: attention and then a feed-forward block in every layer."""

from collections.abc import Sequence

from outrider.circuit import Circuit, CircuitBuilder
from outrider.models.config import Config
from outrider.models.layers.attention import Attention
from outrider.models.layers.decoder import ATTENTION, MODEL, Decoder
from outrider.models.layers.feed_forward import SILU, FeedForward
from outrider.models.layers.rope import read_rotary


def build_transformer(
    name: str,
    config: Config,
    d: Decoder,
    attention: Attention,
    feed_forwards: Sequence[FeedForward],
    *,
    default_context: int,
) -> Circuit:
    """The circuit of a whole model, given a feed-forward block for each layer. `name` is the one that users see."""
    rotary = read_rotary(config, d.head_dim, config.count("max_position_embeddings", default_context))
    config.text("hidden_act", "silu", among=SILU)
    config.per_layer("layer_types", [ATTENTION] * d.layers, among=(ATTENTION,))

    c = CircuitBuilder()
    angles = c.rope_angles(rotary.frequencies, rotary.attention_factor)
    x = d.embed(c)
    for index, feed_forward in enumerate(feed_forwards):
        w = MODEL["layers"][index]
        x = c.add(x, attention.build(c, c.rms_norm(x, w["input_layernorm"], d.eps), angles, w["self_attn"], d))
        x = c.add(x, feed_forward.build(c, c.rms_norm(x, w["post_attention_layernorm"], d.eps), w["mlp"]))
    forward = c.graph(c.rms_norm(x, MODEL["norm"], d.eps))
    return Circuit(name, rotary.max_context, forward, d.lm_head(c), aliases=d.aliases)
