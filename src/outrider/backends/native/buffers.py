"""Gives each of an entry's values a place in scratch memory, which is reused once the value is dead."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from outrider.backends.native._native import staged_row_bytes
from outrider.backends.native.fusion import Instruction, Matmul, reads, writes
from outrider.backends.native.storage import Stored, aligned
from outrider.circuit import Entry, Value, Weight, ops


@dataclass(frozen=True)
class Buffers:
    """Places are in bytes per row: multiply by the most rows to get an offset."""

    values: Mapping[Value, range]  # neither the entry's output, nor constants or slices
    staged: Mapping[tuple[Value, Weight], range]  # a matmul's input, in the form that a weight needs
    row_bytes: int


def row_bytes(value: Value) -> int:
    return aligned(4 * value.width)


def assign_buffers(entry: Entry, instructions: list[Instruction], stored: Mapping[Weight, Stored]) -> Buffers:
    last_use = {_owner(value): index for index, instruction in enumerate(instructions) for value in reads(instruction)}
    live: dict[range, int] = {}  # until which instruction

    def take(size: int, until: int) -> range:
        start = 0
        for taken in sorted(live, key=lambda place: place.start):
            if taken.start - start >= size:
                break
            start = taken.stop
        live[range(start, start + size)] = until
        return range(start, start + size)

    values = {
        value: take(row_bytes(value), last_use[value]) for value in entry.values if isinstance(value.op, ops.Hidden)
    }
    staged: dict[tuple[Value, Weight], range] = {}
    for index, instruction in enumerate(instructions):
        for value in writes(instruction):
            if value.width and value is not entry.output:
                values[value] = take(row_bytes(value), last_use[value])
        if isinstance(instruction, Matmul):
            forms: dict[Hashable, range] = {}
            for weight in instruction.weights:
                place = stored[weight]
                assert place.format
                form = weight if place.input_scales else place.format
                if form not in forms:
                    forms[form] = take(aligned(staged_row_bytes(place.format, instruction.x.width)), index)
                staged[instruction.x, weight] = forms[form]
        live = {place: until for place, until in live.items() if until > index}
    return Buffers(values, staged, max((place.stop for place in (*values.values(), *staged.values())), default=0))


def _owner(value: Value) -> Value:
    return _owner(value.inputs[0]) if isinstance(value.op, ops.Slice) else value
