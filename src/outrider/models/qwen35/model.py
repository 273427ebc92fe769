"""Qwen3.5 and Qwen3-Next: Gated DeltaNet layers, a gated attention layer after every few, and an MTP head.

The feed-forward blocks are dense, or routed experts beside a gated shared one.
"""

from collections.abc import Callable
from functools import partial

from outrider.circuit import Circuit, CircuitBuilder, Value, Weights
from outrider.models.config import Config
from outrider.models.layers.decoder import (
    ATTENTION,
    MODEL,
    per_head_rows,
    read_decoder,
    read_text_config,
)
from outrider.models.layers.feed_forward import SILU, mlp, moe_with_gated_shared_expert, read_sparse_layers
from outrider.models.layers.gated_attention import GatedAttention, norm
from outrider.models.layers.gated_delta import (
    DeltaSizes,
    gated_delta,
    read_delta_sizes,
    read_layer_kinds,
    separate_projections,
)
from outrider.models.layers.mtp import head_graph
from outrider.models.layers.rope import read_rotary, rope_settings

_Projections = Callable[[CircuitBuilder, Value, Weights, DeltaSizes], list[Value]]  # gives qkv, z, b and a


def build(config: Config) -> Circuit:
    return _build(config, "Qwen3.5", separate_projections, has_experts=False, default_mtp_layers=0)


def build_moe(config: Config) -> Circuit:
    return _build(config, "Qwen3.5-MoE", separate_projections, has_experts=True, default_mtp_layers=0)


def build_next(config: Config) -> Circuit:
    """The circuit of Qwen3-Next, whose checkpoints have an MTP head that their config does not mention."""
    is_separate = config.flag("separate_projections", False)  # as a GGUF file has them
    project = partial(_interleaved_projections, is_separate=is_separate)
    return _build(config, "Qwen3-Next", project, has_experts=True, default_mtp_layers=1)


def _build(outer: Config, family: str, project: _Projections, *, has_experts: bool, default_mtp_layers: int) -> Circuit:
    config, tied = read_text_config(outer)
    d = read_decoder(config, head_dim=256, tied=tied)
    rotary = read_rotary(config, d.head_dim, config.count("max_position_embeddings", 32768), fraction=0.25)
    delta = read_delta_sizes(config)
    sparse_layers = read_sparse_layers(config, d.layers) if has_experts else set()
    config.text("hidden_act", "silu", among=SILU)
    config.text("output_gate_type", "silu", among=SILU)
    config.refuse("attn_output_gate", "this family's attention without its gate", unless=True)
    config.refuse("mtp_use_dedicated_embeddings", "an MTP head with an embedding of its own")

    c = CircuitBuilder()
    angles = c.rope_angles(
        rotary.frequencies, rotary.attention_factor, axes=_read_axes(config, len(rotary.frequencies))
    )
    attention = GatedAttention(d.heads, d.kv_heads, d.head_dim, d.eps, d.attention_bias)

    def feed_forward(x: Value, w: Weights, is_sparse: bool) -> Value:
        return (
            moe_with_gated_shared_expert(c, x, w, config)
            if is_sparse
            else mlp(c, x, w, config.count("intermediate_size"))
        )

    x = embedded = d.embed(c)
    for index, kind in enumerate(read_layer_kinds(config, d.layers)):
        c.begin_layer(x)
        w = MODEL["layers"][index]
        y = norm(c, x, w["input_layernorm"], d.eps)
        if kind == ATTENTION:
            x = c.add(x, attention.build(c, y, angles, w["self_attn"]))
        else:
            x = c.add(x, gated_delta(c, project(c, y, w["linear_attn"], delta), w["linear_attn"], d, delta))
        x = c.add(x, feed_forward(norm(c, x, w["post_attention_layernorm"], d.eps), w["mlp"], index in sparse_layers))
    forward, logits, draft = c.graph(norm(c, x, MODEL["norm"], d.eps)), d.lm_head(c), None
    if config.count("mtp_num_hidden_layers", default_mtp_layers, least=0):
        draft = head_graph(c, embedded, angles, attention, partial(feed_forward, is_sparse=bool(sparse_layers)))

    aliases = (("model.", "model.language_model."), *d.aliases)  # as it is nested in a vision checkpoint
    return Circuit(family, rotary.max_context, forward, logits, draft, aliases)


def _read_axes(config: Config, pairs: int) -> tuple[int, ...]:
    """Which of an image token's time, row and column turns each pair. They take turns, until a section is used up."""
    rope = rope_settings(config).with_defaults(mrope_section=[11, 11, 10])
    if len(sections := rope.numbers("mrope_section")) < 3:
        raise rope.bad("mrope_section", "three numbers")
    return tuple(pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in range(pairs))


def _interleaved_projections(
    c: CircuitBuilder, x: Value, w: Weights, s: DeltaSizes, *, is_separate: bool
) -> list[Value]:
    """The projections from two tensors, which hold each key head's parts side by side.

    Where a file has them separate, an adapter still names those two.
    """
    group = s.value_heads // s.key_heads
    sizes = {"qkvz": (s.key_dim, s.key_dim, group * s.value_dim, group * s.value_dim), "ba": (group, group)}

    def take(name: str, letters: str) -> Value:
        rows = tuple(rows for letter in letters for rows in per_head_rows(s.key_heads, sizes[name], name.index(letter)))
        joined = w[f"in_proj_{name}"].tensor("weight", s.key_heads * sum(sizes[name]), x.width, rows=rows)
        separate = w[f"in_proj_{letters}"].tensor("weight", joined.num_rows, x.width)
        return c.project(x, separate.or_stored_as(joined) if is_separate else joined)

    return [take("qkvz", "qkv"), take("qkvz", "z"), take("ba", "b"), take("ba", "a")]
