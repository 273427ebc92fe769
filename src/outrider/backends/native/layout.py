"""Where everything goes. It is worked out from the circuit alone, so the plan and the allocation cannot differ."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from outrider.backends import Workload
from outrider.backends.host_sampling import sampler_bytes
from outrider.backends.native._native import (
    MAX_CHOSEN_GROUPS,
    MAX_CONV_TAPS,
    MAX_EXPERTS,
    MAX_HEAD_DIM,
    MAX_SHARED_DIM,
    SPAN_TOKENS,
)
from outrider.backends.native.buffers import Buffers, IsFence, assign_buffers, row_bytes
from outrider.backends.native.fusion import Instruction, fuse
from outrider.backends.native.storage import Stored, aligned, place_weights
from outrider.circuit import Graph, Role, Value, Weight, ops
from outrider.circuit.stored import StoredAs
from outrider.errors import CheckpointError

# Room for the threads to share the keys of this many rows. Rows beyond it get the same result, from one thread each.
_SPLIT_ROWS = 8
_MOST_PARTIAL_BYTES = 16 << 20
_MOST_TABLE_ROWS = 1 << 30


@dataclass(frozen=True)
class Lowered:
    """A graph as instructions over buffers."""

    graph: Graph
    max_rows: int
    instructions: list[Instruction]
    buffers: Buffers
    output: slice  # of the scratch memory


class NativeLayout:
    """The places of a workload's weights and buffers.

    Scratch memory holds the temporaries, which all graphs share, then each graph's output, then attention's.
    """

    def __init__(self, workload: Workload, is_fence: IsFence | None = None) -> None:
        self.workload = workload
        graphs = tuple(graph for graph, _ in workload.graphs.values())
        self.weights, self.weights_bytes, programs, partial_floats = _lower(
            graphs, workload.weights, frozenset(workload.stored.items()), is_fence
        )
        sized = list(zip(workload.graphs.items(), programs, strict=True))
        end = max(rows * buffers.row_bytes for (_, (_, rows)), (_, buffers) in sized)
        self.graphs: dict[str, Lowered] = {}
        for (name, (graph, rows)), (instructions, buffers) in sized:
            start, end = end, end + rows * row_bytes(graph.output)
            self.graphs[name] = Lowered(graph, rows, instructions, buffers, slice(start, end))
        partial_bytes = 4 * partial_floats * _SPLIT_ROWS * -(-workload.max_context // SPAN_TOKENS)
        self.partials = slice(end, end + aligned(min(partial_bytes, _MOST_PARTIAL_BYTES)))
        self.scratch_bytes: int = self.partials.stop
        self.sampler_bytes = sampler_bytes(workload)

    @property
    def weights_format(self) -> str:
        """Of a file that runs as stored, it lists the types, the bulkiest first."""
        if not self.workload.stored:
            return self.workload.weights
        sizes: Counter[str] = Counter()
        for weight, place in self.weights.items():
            if place.format and weight.role is not Role.DRAFT_VOCABULARY:
                name = place.format.name if weight in self.workload.stored else place.format.name.lower()
                sizes[name] += self.weight_size_bytes(weight)
        return f"stored {' + '.join(name for name, _ in sizes.most_common())}"

    def weight_size_bytes(self, weight: Weight) -> int:
        place = self.weights[weight]
        return place.end - int(place.data.start)


class _Lowering(NamedTuple):
    weights: Mapping[Weight, Stored]
    weights_bytes: int
    programs: list[tuple[list[Instruction], Buffers]]
    partial_floats: int  # of one row and span


@lru_cache(maxsize=4)
def _lower(
    graphs: tuple[Graph, ...], precision: str, stored: frozenset[tuple[Weight, StoredAs]], is_fence: IsFence | None
) -> _Lowering:
    """The slow part, which no capacity changes. Fitting a budget tries dozens of those."""
    values = [value for graph in graphs for value in graph.values]
    for value in values:
        _check_limits(value)
    weights = place_weights(graphs, precision, dict(stored))
    programs = []
    for graph in graphs:
        instructions = fuse(graph)
        programs.append((instructions, assign_buffers(graph, instructions, weights, is_fence)))
    return _Lowering(weights, max(place.end for place in weights.values()), programs, max(map(_partial_floats, values)))


def _partial_floats(value: Value) -> int:
    if isinstance(value.op, ops.Attend):
        return value.width + 2 * value.width // value.op.cache.head_dim
    if isinstance(value.op, ops.AttendLatent):
        return value.width + 2 * value.width // value.op.cache.latent_dim
    return 0


def _check_limits(value: Value) -> None:
    def check(name: str, size: int, what: str, most: int) -> None:
        if size > most:
            raise CheckpointError(f"{name} has {size} {what}, and the native kernels take at most {most}.")

    match value.op:
        case ops.StoreKv(cache):
            check(cache.name, cache.head_dim, "dimensions per head", MAX_HEAD_DIM)
        case ops.ItemAttention(head_dim):
            check("A layer", head_dim, "dimensions per head", MAX_HEAD_DIM)
        case ops.StoreLatent(latents):
            check(latents.name, latents.latent_dim, "latent dimensions", MAX_HEAD_DIM)
            check(latents.name, latents.shared_dim, "shared key dimensions", MAX_SHARED_DIM)
        case ops.DeltaRule(h) | ops.Scan(h):
            check(h.name, h.key_dim, "dimensions per head", MAX_HEAD_DIM)
        case ops.CausalConv(taps, window):
            check(window.name, taps.shape[-1], "taps", MAX_CONV_TAPS)
        case ops.ChooseKeys(keys):
            check(keys.name, value.width, "groups of keys for each query", MAX_CHOSEN_GROUPS)
        case ops.NgramEmbed(table):
            check(table.name, table.num_rows, "rows", _MOST_TABLE_ROWS)
        case ops.Route():
            check("A layer", value.inputs[0].width, "experts", MAX_EXPERTS)
