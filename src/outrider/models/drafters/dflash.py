"""DFlash: a few Qwen3 layers that fill in a block of masks, and attend to keys made from the target's hidden states.

DFlash2 adds short convolutions within the block. It and DSpark also correct each guess by the token before it.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce

from outrider.circuit import Circuit, CircuitBuilder, DraftBlock, DraftScores, Graph, Role, Value, Weight, Weights
from outrider.errors import CheckpointError
from outrider.models.drafters.dflash_settings import Settings
from outrider.models.drafters.fitting import check_sizes, misfit
from outrider.models.layers.attention import store_kv
from outrider.models.layers.feed_forward import mlp
from outrider.models.layers.mtp import HEAD
from outrider.models.layers.windows import Window


def attach(s: Settings, target: Circuit) -> Circuit:
    config, d = s.config, s.decoder
    check_sizes(config.model, d.hidden_size, d.vocab_size, target)
    if not (num_states := len(target.forward.hidden_states)):
        raise CheckpointError(f"{config.model} reads one residual stream, which {target.family} does not have.")
    if max(s.layers) >= num_states:
        raise misfit(config.model, f"it reads layer {max(s.layers)}, and this one has {num_states - 1}")
    wide = target.forward.with_hidden_states(s.layers)
    scores, link, carried = _link(s, target, _scores(s, target))
    context = _context(s, wide.output.width)
    block = DraftBlock(s.block_size, s.mask_token, s.first_guess, s.layers, context, link, carried)
    table = _table(HEAD["embed_tokens"], *target.embedding.shape) if config.flag("has_own_embedding", False) else None
    draft = _block(s, table or target.embedding)
    return replace(target, draft=draft, wide_forward=wide, draft_scores=scores, draft_block=block)


def _context(s: Settings, width: int) -> Graph:
    c, d = CircuitBuilder(), s.decoder
    angles = c.rope_angles(s.rotary.frequencies, s.rotary.attention_factor)
    _, features = c.split(c.hidden(width), d.hidden_size, width - d.hidden_size)
    x = c.rms_norm(c.linear(features, HEAD["fc"], d.hidden_size), HEAD["hidden_norm"], d.eps)
    *earlier, last = (_store(c, x, angles, s, index) for index in range(d.layers))
    return c.graph(last, earlier)


def _block(s: Settings, embedding: Weight) -> Graph:
    """Its rows' K and V lie after the context's, until the target's own for those positions replace them."""
    c, d = CircuitBuilder(), s.decoder
    angles = c.rope_angles(s.rotary.frequencies, s.rotary.attention_factor)

    def attend(index: int, x: Value) -> Value:
        w = HEAD["layers"][index]["self_attn"]
        q = c.linear(x, w["q_proj"], d.heads * d.head_dim, bias=d.attention_bias)
        q = c.rope(c.rms_norm(q, w["q_norm"], d.eps, group=d.head_dim), angles, d.head_dim)
        y = c.attend(q, _store(c, x, angles, s, index), bidirectional=not s.masks[index].is_causal)
        return c.linear(y, w["o_proj"], d.hidden_size, bias=d.attention_bias)

    def residual(x: Value, norm: Weights, conv: Weights, mix: Callable[[Value], Value]) -> Value:
        y = c.rms_norm(x, norm, d.eps)
        return c.add(x, _between_convolutions(c, y, conv, s, mix) if s.kind == "DFlash2" else mix(y))

    x = c.scale(c.embed(embedding), s.config.number("input_embedding_scale", 1.0))
    for index in range(d.layers):
        w = HEAD["layers"][index]
        feed_forward = partial(mlp, c, w=w["mlp"], width=s.config.count("intermediate_size"), activation=s.activation)
        x = residual(x, w["input_layernorm"], w["attention_conv"], partial(attend, index))
        x = residual(x, w["post_attention_layernorm"], w["mlp_conv"], feed_forward)
    return c.graph(c.rms_norm(x, HEAD["norm"], d.eps))


def _store(c: CircuitBuilder, x: Value, angles: Value, s: Settings, index: int) -> Value:
    d, w = s.decoder, HEAD["layers"][index]["self_attn"]
    k, v = (c.linear(x, w[name], d.kv_heads * d.head_dim, bias=d.attention_bias) for name in ("k_proj", "v_proj"))
    k = c.rope(c.rms_norm(k, w["k_norm"], d.eps, group=d.head_dim), angles, d.head_dim)
    # A ring would need snapshots, which the target may not have.
    return store_kv(c, k, v, d.head_dim, w, Window(s.masks[index].window, ring=False))


def _between_convolutions(c: CircuitBuilder, x: Value, w: Weights, s: Settings, mix: Callable[[Value], Value]) -> Value:
    """Each row adds to the taps of both, a number for each group of channels."""
    taps = s.config.count("conv_kernel_size", 2, most=s.block_size)
    groups = x.width // s.config.divisor("conv_group_size", x.width, 16)
    bases = c.split(c.constant(w.tensor("base_kernel", 2, taps, x.width)), *[x.width] * 2 * taps)
    changes = c.split(c.linear(x, w["kernel_projection"], 2 * taps * groups), *[groups] * 2 * taps)
    kernels = [c.add(c.repeat(change, x.width), base) for change, base in zip(changes, bases, strict=True)]

    def convolve(y: Value, side: int) -> Value:
        return reduce(c.add, map(c.mul, kernels[side * taps :], [y, *c.earlier(y, taps - 1, layer=w[side])]))

    return convolve(mix(convolve(x, 0)), 1)


def _scores(s: Settings, target: Circuit) -> DraftScores:
    config = s.config
    count = config.count("draft_vocab_size", target.vocab_size, most=target.vocab_size)
    is_own = count < target.vocab_size or config.flag("has_own_lm_head", False)
    cap = config.number("final_logit_softcapping") if config.get("final_logit_softcapping") else None
    lm_head = _table(HEAD["lm_head"], count, target.width) if is_own else target.lm_head
    return DraftScores(lm_head, config.number("output_multiplier", 1.0), cap)


def _link(s: Settings, target: Circuit, scores: DraftScores) -> tuple[DraftScores, Graph, int]:
    """Adds the correction to the scores. Also gives the graph that makes its input, and what that carries along."""
    c, config, rows = CircuitBuilder(), s.config, scores.lm_head.num_rows
    if s.kind == "DFlash2":
        w, rank = HEAD["candidate_selector"], config.count("selector_rank", 256, most=1 << 14)
        x, before = c.hidden(target.width), c.embed(_table(w["predecessor_codebook"], target.vocab_size, rank))
        correction, shortlist = _table(w["successor_codebook"], rows, rank), config.count("selector_top_k", 16)
        link = c.concat(x, c.mul(before, c.linear(x, w["hidden_projection"], rank)))
        return replace(scores, correction=correction, shortlist=shortlist), c.graph(link), 0
    rank = config.count("markov_rank", 256, least=0, most=1 << 14) if s.kind == "DSpark" else 0
    if not rank:
        return scores, c.graph(c.concat(c.hidden(target.width))), 0
    w, kind = HEAD["markov_head"], config.text("markov_head_type", "vanilla", among=("vanilla", "gated", "rnn"))
    scores = replace(scores, correction=_table(w["markov_w2"], rows, rank))
    before = c.embed(_table(w["markov_w1"], target.vocab_size, rank))
    if kind != "rnn":
        x = c.hidden(target.width)
        if kind == "gated":
            before = c.sigmoid_gate(c.linear(c.concat(x, before), w["gate_proj"], rank, bias=True), before)
        return scores, c.graph(c.concat(x, before)), 0
    x, state = c.split(c.hidden(target.width + rank), target.width, rank)
    gate, new, out = c.split(c.linear(c.concat(state, before, x), w["joint_proj"], 3 * rank, bias=True), *[rank] * 3)
    state = c.add(c.sigmoid_gate(gate, state), c.sigmoid_gate(c.scale(gate, -1), c.soft_cap(new, 1)))
    return scores, c.graph(c.concat(x, c.soft_cap(out, 1), state)), rank


def _table(w: Weights, rows: int, width: int) -> Weight:
    """A row for each token. Codebooks are published with no `.weight`."""
    table = Weight(f"{w.path}.weight", (rows, width), role=Role.VOCABULARY)
    return table.or_stored_as(replace(table, name=w.path))
