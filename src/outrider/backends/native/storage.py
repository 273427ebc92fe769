"""Decides each weight's format, and its place in one block of memory."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from outrider.backends.native._native import COLUMN_GROUP, Format, matrix_bytes
from outrider.circuit import Graph, Role, Weight
from outrider.circuit.stored import StoredAs

_LINE_BYTES = 64
_NARROW_OUTPUTS = 128  # a gate per head: few bytes, and each output steers a whole head


def aligned(size_bytes: int) -> int:
    return size_bytes + -size_bytes % _LINE_BYTES


def member_pitch(stack: Weight) -> int:
    """A stack is packed as one tall matrix, in which each member starts a column group."""
    return stack.out_features + -stack.out_features % COLUMN_GROUP


def packed_outputs(weight: Weight) -> int:
    return weight.stack_size * member_pitch(weight) if weight.stack_size else weight.out_features


@dataclass(frozen=True)
class Stored:
    format: Format | None  # None for a small weight, kept as plain f32
    data: slice
    input_scales: slice | None = None
    input_order: slice | None = None

    @property
    def end(self) -> int:
        return aligned((self.input_scales or self.input_order or self.data).stop)


def place_weights(graphs: Iterable[Graph], precision: str, stored: Mapping[Weight, StoredAs]) -> dict[Weight, Stored]:
    """In order of first use, so that a step reads memory from front to back."""
    places: dict[Weight, Stored] = {}
    start = 0
    for graph in graphs:
        for weight, is_matrix in graph.weights.items():
            if weight in places:
                continue
            if not is_matrix:
                places[weight] = Stored(None, slice(start, start + 4 * weight.size))
            elif form := stored.get(weight):
                places[weight] = _place(weight, Format[form.type], start, is_reordered=form.is_reordered)
            else:
                places[weight] = _place(weight, _format(weight, precision), start)
            start = places[weight].end
    return places


def _format(weight: Weight, precision: str) -> Format:
    if weight.role is Role.DRAFT_VOCABULARY:
        return Format.Q4
    if weight.role is Role.ROUTER:
        return Format.F32 if precision == "f32" else Format.BF16
    if precision == "q4" and weight.role is Role.VOCABULARY:
        return Format.Q6
    if precision == "q4" and packed_outputs(weight) < _NARROW_OUTPUTS:
        return Format.Q8
    return Format[precision.upper()]


def _place(weight: Weight, matrix_format: Format, start: int, *, is_reordered: bool = False) -> Stored:
    end = start + matrix_bytes(matrix_format, packed_outputs(weight), weight.in_features)
    per_input = slice(end, end + 4 * weight.in_features)
    is_scaled = matrix_format is Format.Q4 and weight.role is Role.LAYER and not weight.stack_size
    return Stored(
        matrix_format, slice(start, end), per_input if is_scaled else None, per_input if is_reordered else None
    )
