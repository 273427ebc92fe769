"""Gives each of a graph's values a place in scratch memory, which is reused once the value is dead."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain

from outrider.backends.native._native import ITEM_PACKED_WORDS, staged_row_bytes
from outrider.backends.native.fusion import Instruction, Matmul, reads, writes
from outrider.backends.native.storage import Stored, aligned
from outrider.circuit import Graph, KvRing, Value, Weight, ops

IsFence = Callable[[Instruction], bool]


@dataclass(frozen=True)
class Buffers:
    """The places of a graph's values, in bytes per row: multiply by the most rows to get an offset."""

    values: Mapping[Value, range]  # neither the graph's output, nor constants or slices
    staged: Mapping[tuple[Value, Weight], range]  # by an op's first input: what a weight multiplies, in its form
    expert_work: Mapping[Value, list[range]]  # as `expert_work_bytes` lists it
    packed_keys: Mapping[Value, range]  # of attention within items
    row_bytes: int


def row_bytes(value: Value) -> int:
    """The value of a ring's `StoreKv` is its spill, which has room for a token's K and V in any format."""
    if isinstance(value.op, ops.StoreKv | ops.ReadKv) and isinstance(ring := value.op.cache, KvRing):
        return aligned(max(ring.paged.size_bytes({ring.storage: dtype}) for dtype in ring.dtypes))
    return aligned(4 * value.width)


def expert_work_bytes(op: ops.Experts) -> tuple[int, int, int]:
    """For each expert that a row visits: its hidden values, its result, and the bookkeeping of the sort."""
    return 4 * op.down.in_features, 4 * op.down.out_features, 20


def assign_buffers(
    graph: Graph, instructions: list[Instruction], stored: Mapping[Weight, Stored], is_fence: IsFence | None = None
) -> Buffers:
    """With `is_fence`, a place is reused only once a fence after its last use has ended."""
    last_use = {
        owner_of(value): index for index, instruction in enumerate(instructions) for value in reads(instruction)
    }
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
        value: take(row_bytes(value), last_use[value]) for value in graph.values if isinstance(value.op, ops.Hidden)
    }
    staged: dict[tuple[Value, Weight], range] = {}
    expert_work: dict[Value, list[range]] = {}
    packed_keys: dict[Value, range] = {}
    for index, instruction in enumerate(instructions):
        for value in writes(instruction):
            if row_bytes(value) and value is not graph.output:
                values[value] = take(row_bytes(value), last_use[value])
            if isinstance(value.op, ops.Experts):
                visits = value.inputs[1].width // 2
                expert_work[value] = [take(aligned(visits * size), index) for size in expert_work_bytes(value.op)]
            if isinstance(value.op, ops.ItemAttention):
                packed_keys[value] = take(ITEM_PACKED_WORDS * row_bytes(value.inputs[1]), index)
        for x, weights, per_row in _products(instruction):
            forms: dict[Hashable, range] = {}
            for weight in weights:
                place = stored[weight]
                assert place.format
                form = weight if place.input_scales or place.input_order else place.format
                if form not in forms:
                    forms[form] = take(aligned(per_row * staged_row_bytes(place.format, weight.in_features)), index)
                staged[x, weight] = forms[form]
        if not is_fence or is_fence(instruction):
            live = {place: until for place, until in live.items() if until > index - bool(is_fence)}
    places = chain(values.values(), staged.values(), packed_keys.values(), *expert_work.values())
    return Buffers(values, staged, expert_work, packed_keys, max((place.stop for place in places), default=0))


def carried_into(instructions: list[Instruction]) -> list[Value]:
    """The values with rows that these instructions read, and that were computed before them."""
    written = {value for instruction in instructions for value in writes(instruction)}
    read = dict.fromkeys(owner_of(value) for instruction in instructions for value in reads(instruction))
    return [value for value in read if value not in written and value.width and not isinstance(value.op, ops.Constant)]


def _products(instruction: Instruction) -> Iterator[tuple[Value, list[Weight], int]]:
    """The op's first input, weights that multiply the same vectors, and how many of those a row has."""
    if isinstance(instruction, Matmul):
        yield instruction.x, instruction.weights, 1
    elif isinstance(op := instruction.op, ops.HeadLinear):
        yield instruction.inputs[0], [op.weight], instruction.width // op.weight.out_features
    elif isinstance(op, ops.Experts):
        x, routes, *_ = instruction.inputs
        yield x, list(op.stacks[:-1]), routes.width // 2
        yield x, [op.down], routes.width // 2


def owner_of(value: Value) -> Value:
    """The value whose memory this one is, or is a slice of."""
    return owner_of(value.inputs[0]) if isinstance(value.op, ops.Slice) else value
