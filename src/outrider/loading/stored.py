"""Finds which matrices can run just as a quantised file stores them, from its header alone."""

import logging
from dataclasses import replace

from outrider.backends.formats import runs_as_stored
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


def warn_of_widening(checkpoint: Checkpoint) -> None:
    """Logs one warning if the file has quantised types that no kernel runs."""
    if widened := [kind for kind in checkpoint.quantised_types if not runs_as_stored(kind)]:
        logging.getLogger(__name__).warning(
            "%s has %d tensors of type %s, which are widened at load and take more memory than in the file.",
            checkpoint.name,
            len(widened),
            " or ".join(sorted(set(widened))),
        )


def _stored_as(weight: Weight, checkpoint: Checkpoint) -> StoredAs | None:
    for source in (weight, *weight.alternatives):
        name = source.name.format(0)  # a GGUF file keeps all the members of a stack in one tensor
        kind = checkpoint.stored_type(name)
        if kind in _FLOAT_TYPES:
            return StoredAs(kind)
        if kind:
            is_reordered = checkpoint.column_order(name) is not None
            has_blocks = runs_as_stored(kind) and checkpoint.block_type(name)
            fits = has_blocks and not source.transposed and not (is_reordered and source.stack_size)
            return StoredAs(kind, is_reordered) if fits else None
    return None
