"""Finds which matrices can run just as a quantised file stores them, from its header alone."""

from dataclasses import replace

from outrider.checkpoints import Checkpoint
from outrider.circuit import Circuit, Weight
from outrider.circuit.stored import StoredAs

_FLOAT_TYPES = ("F32", "F16", "BF16")


def with_stored_types(circuit: Circuit, checkpoint: Checkpoint) -> Circuit:
    if not checkpoint.is_quantised:
        return circuit
    graphs = circuit.graphs.values()
    matrices = {weight for graph in graphs for weight, is_matrix in graph.weights.items() if is_matrix}
    return replace(circuit, stored={weight: form for weight in matrices if (form := _stored_as(weight, checkpoint))})


def _stored_as(weight: Weight, checkpoint: Checkpoint) -> StoredAs | None:
    for source in (weight, *weight.alternatives):
        name = source.name.format(0)  # a GGUF file keeps all the members of a stack in one tensor
        kind = checkpoint.stored_type(name)
        if kind in _FLOAT_TYPES:
            return StoredAs(kind)
        if kind:
            is_reordered = checkpoint.column_order(name) is not None
            fits = checkpoint.block_type(name) and not source.transposed and not (is_reordered and source.stack_size)
            return StoredAs(kind, is_reordered) if fits else None
    return None
