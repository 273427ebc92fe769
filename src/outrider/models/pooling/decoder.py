"""A decoder as a pooling model, as in Qwen3-Embedding: its forward graph, with each item's attention uncached."""

from dataclasses import replace

from outrider.circuit import Circuit, Graph, Value, ops
from outrider.errors import CheckpointError
from outrider.models.pooling.circuit import ROWS, PoolingCircuit
from outrider.models.pooling.recipe import Recipe


def build(name: str, circuit: Circuit, recipe: Recipe) -> PoolingCircuit:
    rows = _without_cache(circuit.forward)
    if rows.states:
        raise CheckpointError(
            f"{name} is a {circuit.family} that embeds, but Outrider pools only plain, full attention."
        )
    aliases = (*circuit.aliases, ("model.", ""))  # it is saved with no LM head
    return PoolingCircuit(circuit.family, {ROWS: rows}, recipe, circuit.vocab_size, circuit.max_context, aliases)


def _without_cache(forward: Graph) -> Graph:
    copies: dict[Value, Value] = {}
    for value in forward.values:
        op, inputs = value.op, tuple(copies[operand] for operand in value.inputs)
        if isinstance(op, ops.Attend) and op == ops.Attend(op.cache, op.scale, 0):
            q, stored = inputs
            op, inputs = ops.ItemAttention(op.cache.head_dim, op.scale, is_causal=True), (q, *stored.inputs)
        copies[value] = replace(value, op=op, inputs=inputs)
    return Graph.leading_to(copies[forward.output], list(copies.values()))
