"""The plan of a model's weights: each one's format, and its place in one block of memory."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from outrider.backends.native._native import COLUMN_GROUP, Format, matrix_bytes
from outrider.circuit import Graph, Role, Weight
from outrider.circuit.stored import StoredAs

_LINE_BYTES = 64
_NARROW_OUTPUTS = 128  # a gate per head: few bytes, and each output steers a whole head


class _Precision(NamedTuple):
    """What a value of the `weights` option gives each kind of matrix, by the names of native/formats.h."""

    layer: str
    narrow: str
    vocabulary: str
    router: str
    draft_vocabulary: str = "Q4"
    scales_inputs: bool = False  # of the matrices that get `layer`, but for stacks


PRECISIONS = {
    "f32": _Precision(layer="F32", narrow="F32", vocabulary="F32", router="F32"),
    "bf16": _Precision(layer="BF16", narrow="BF16", vocabulary="BF16", router="BF16"),
    "q8": _Precision(layer="Q8", narrow="Q8", vocabulary="Q8", router="BF16"),
    "q4": _Precision(layer="Q4", narrow="Q8", vocabulary="Q6", router="BF16", scales_inputs=True),
}


def aligned(size_bytes: int) -> int:
    """The size, rounded up to whole cache lines."""
    return size_bytes + -size_bytes % _LINE_BYTES


def member_pitch(stack: Weight) -> int:
    """The rows that each member takes in a packed stack, which is one tall matrix. Each starts a column group."""
    return stack.out_features + -stack.out_features % COLUMN_GROUP


def packed_outputs(weight: Weight) -> int:
    """The rows of the weight as one packed matrix."""
    return weight.stack_size * member_pitch(weight) if weight.stack_size else weight.out_features


@dataclass(frozen=True)
class Stored:
    """One weight's format and bytes. Its repr is part of the weight cache's key."""

    format: Format | None  # None for a small weight, kept as plain f32
    data: slice
    input_scales: slice | None = None
    input_order: slice | None = None

    @property
    def end(self) -> int:
        return aligned((self.input_scales or self.input_order or self.data).stop)


def place_weights(graphs: Iterable[Graph], precision: str, stored: Mapping[Weight, StoredAs]) -> dict[Weight, Stored]:
    """Each weight's place. They lie in order of first use, so that a step reads memory from front to back."""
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
                places[weight] = _place_packed(weight, PRECISIONS[precision], start)
            start = places[weight].end
    return places


def _place_packed(weight: Weight, precision: _Precision, start: int) -> Stored:
    by_role = {
        Role.VOCABULARY: precision.vocabulary,
        Role.DRAFT_VOCABULARY: precision.draft_vocabulary,
        Role.ROUTER: precision.router,
        Role.SENSITIVE: precision.router,
    }
    if weight.role in by_role:
        return _place(weight, Format[by_role[weight.role]], start)
    if packed_outputs(weight) < _NARROW_OUTPUTS:
        return _place(weight, Format[precision.narrow], start)
    is_scaled = precision.scales_inputs or (weight.role is Role.UNEVEN and precision.layer == "Q8")
    return _place(weight, Format[precision.layer], start, is_scaled=is_scaled and not weight.stack_size)


def _place(
    weight: Weight, matrix_format: Format, start: int, *, is_scaled: bool = False, is_reordered: bool = False
) -> Stored:
    end = start + matrix_bytes(matrix_format, packed_outputs(weight), weight.in_features)
    per_input = slice(end, end + 4 * weight.in_features)
    return Stored(
        matrix_format, slice(start, end), per_input if is_scaled else None, per_input if is_reordered else None
    )
