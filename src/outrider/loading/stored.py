"""Finds which matrices can run just as a quantised file stores them."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace

from outrider.backends.formats import runs_as_stored
from outrider.checkpoints import Checkpoint, TensorStore
from outrider.circuit import Circuit, Graph, Weight
from outrider.circuit.stored import StoredAs
from outrider.models.layers.mtp import is_of_head

FLOAT_TYPES = ("F32", "F16", "BF16")


def with_stored_types(circuit: Circuit, checkpoint: Checkpoint) -> Circuit:
    """A GGUF file's header has the types. Quantised safetensors are taken to be so in their experts, as is usual."""
    if checkpoint.is_quantised:
        return _with_forms(circuit, lambda weight: _stored_as(weight, checkpoint))
    if kind := checkpoint.declared_block_type:
        return _with_forms(circuit, lambda weight: StoredAs(kind) if _looks_like_experts(weight) else None)
    return circuit


def with_confirmed_types(circuit: Circuit, checkpoint: Checkpoint, store: TensorStore) -> Circuit:
    """Puts what the safetensors really hold in place of that guess."""
    kind = checkpoint.declared_block_type
    if kind is None:
        return circuit

    def form_of(weight: Weight) -> StoredAs | None:
        source = next((each for each in (weight, *weight.alternatives) if each.name.format(0) in store), weight)
        has_blocks = all(store.block_type(name) == kind for name in source.names)
        return StoredAs(kind) if has_blocks and not source.transposed else None

    return _with_forms(circuit, form_of)


def with_head_types(circuit: Circuit, head: Checkpoint) -> Circuit:
    """Takes the types of the head's own matrices from the file that holds them."""
    matrices = [weight for weight, is_matrix in circuit.draft_weights.items() if is_matrix]
    own = {weight: form for weight in matrices if head.is_quantised and (form := _stored_as(weight, head))}
    return replace(circuit, stored={w: form for w, form in circuit.stored.items() if not is_of_head(w.name)} | own)


def warn_of_widening(checkpoint: Checkpoint) -> None:
    """Logs one warning if the file has quantised types that no kernel runs."""
    if widened := [kind for kind in checkpoint.quantised_types if not runs_as_stored(kind)]:
        logging.getLogger(__name__).warning(
            "%s has %d tensors of type %s, which are widened at load and take more memory than in the file.",
            checkpoint.name,
            len(widened),
            " or ".join(sorted(set(widened))),
        )


def stored_forms(graphs: Iterable[Graph], checkpoint: Checkpoint) -> dict[Weight, StoredAs]:
    """The matrices of an encoder that a quantised GGUF file has in a type that runs."""
    return _forms(graphs, lambda weight: _stored_as(weight, checkpoint)) if checkpoint.is_quantised else {}


def _with_forms(circuit: Circuit, form_of: Callable[[Weight], StoredAs | None]) -> Circuit:
    return replace(circuit, stored=_forms(circuit.graphs.values(), form_of))


def _forms(graphs: Iterable[Graph], form_of: Callable[[Weight], StoredAs | None]) -> dict[Weight, StoredAs]:
    matrices = {weight for graph in graphs for weight, is_matrix in graph.weights.items() if is_matrix}
    return {weight: form for weight in matrices if (form := form_of(weight))}


def _looks_like_experts(weight: Weight) -> bool:
    return any(source.is_split for source in (weight, *weight.alternatives)) and weight.in_features % 32 == 0


def _stored_as(weight: Weight, checkpoint: Checkpoint) -> StoredAs | None:
    for source in (weight, *weight.alternatives):
        name = source.name.format(0)  # a GGUF file keeps all the members of a stack in one tensor
        kind = checkpoint.stored_type(name)
        if kind in FLOAT_TYPES:
            return StoredAs(kind)
        if kind:
            is_reordered = checkpoint.column_order(name) is not None
            has_blocks = runs_as_stored(kind) and checkpoint.block_type(name)
            fits = has_blocks and not source.transposed and not (is_reordered and source.stack_size)
            return StoredAs(kind, is_reordered) if fits else None
    return None
