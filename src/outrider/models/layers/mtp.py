"""An MTP head as Qwen3.5 has it: one gated attention layer over a token and the hidden state before it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import gcd

from outrider.circuit import Circuit, CircuitBuilder, Graph, Value, Weight, Weights, ops
from outrider.models.layers.feed_forward import mlp
from outrider.models.layers.gated_attention import GatedAttention, norm

HEAD = Weights("mtp")
_MAX_KV_HEADS = 9
_ROPE_PAIRS = 8
_LOWEST_FREQUENCY = 1 / 64  # radians per token


@dataclass(frozen=True)
class HeadShape:
    """The settings of a dense head. Its width is the target's."""

    attention: GatedAttention
    rope_frequencies: tuple[float, ...]
    rope_gain: float
    mlp_width: int

    @classmethod
    def for_width(cls, width: int) -> "HeadShape":
        """The shape that format 1 gave a new head, for a target of this width.

        Every frequency is fast enough to be seen in full in short texts, so that long ones bring no new angles.
        """
        head_dim = 64 if width <= 1024 else 128
        heads = max(1, width // head_dim)
        kv_heads = max(gcd(heads, count) for count in range(1, _MAX_KV_HEADS + 1))
        frequencies = tuple(_LOWEST_FREQUENCY ** (pair / (_ROPE_PAIRS - 1)) for pair in range(_ROPE_PAIRS))
        return cls(GatedAttention(heads, kv_heads, head_dim, 1e-6, False), frequencies, 1.0, 2 * width)

    @classmethod
    def of(cls, draft: Graph) -> "HeadShape | None":
        """The shape of an existing head, or None if it has experts or another family's layout."""
        values = {type(value.op): value for value in draft.values}
        if ops.Experts in values or not any(weight.name == f"{HEAD.path}.fc.weight" for weight in draft.weights):
            return None
        attend, angles, rms = values[ops.Attend].op, values[ops.RopeAngles].op, values[ops.RmsNorm].op
        assert isinstance(attend, ops.Attend)
        assert isinstance(angles, ops.RopeAngles)
        assert isinstance(rms, ops.RmsNorm)
        dim, has_bias = attend.cache.head_dim, any(weight.name.endswith(".bias") for weight in draft.weights)
        attention = GatedAttention(values[ops.Attend].width // dim, attend.cache.heads, dim, rms.eps, has_bias)
        return cls(attention, angles.frequencies, angles.gain, values[ops.Linear].inputs[0].width)

    def attach(self, circuit: Circuit, vocabulary: tuple[int, ...] = ()) -> Circuit:
        """A copy of a circuit of any family, with a head of this shape in place of its own."""
        c = CircuitBuilder()
        angles, feed_forward = (
            c.rope_angles(self.rope_frequencies, self.rope_gain),
            partial(mlp, c, width=self.mlp_width),
        )
        draft = head_graph(c, c.embed(circuit.embedding), angles, self.attention, feed_forward)
        return in_place_of_head(circuit, draft, vocabulary)


def head_graph(
    c: CircuitBuilder,
    embedded: Value,
    angles: Value,
    attention: GatedAttention,
    feed_forward: Callable[[Value, Weights], Value],
) -> Graph:
    """The graph of an MTP head: the next hidden state, from a token's embedding and the hidden state before it."""
    eps, layer = attention.eps, HEAD["layers"][0]
    token = norm(c, embedded, HEAD["pre_fc_norm_embedding"], eps)
    before = norm(c, c.hidden(embedded.width), HEAD["pre_fc_norm_hidden"], eps)
    x = c.linear(c.concat(token, before), HEAD["fc"], embedded.width)
    y = norm(c, x, layer["input_layernorm"], eps)
    # Position 0 has no hidden state before it, and so no row.
    x = c.add(x, attention.build(c, y, angles, layer["self_attn"], first_position=1))
    x = c.add(x, feed_forward(norm(c, x, layer["post_attention_layernorm"], eps), layer["mlp"]))
    return c.graph(norm(c, x, HEAD["norm"], eps))


def in_place_of_head(circuit: Circuit, draft: Graph, vocabulary: tuple[int, ...]) -> Circuit:
    stored = {weight: form for weight, form in circuit.stored.items() if not is_of_head(weight.name)}
    return replace(circuit.without_head(), draft=draft, draft_vocabulary=vocabulary, stored=stored)


def is_of_head(tensor: str) -> bool:
    return tensor.startswith(f"{HEAD.path}.")


def head_weights(circuit: Circuit) -> list[Weight]:
    """The head's own weights: all but those that it shares with the target."""
    return list(circuit.draft_weights)
