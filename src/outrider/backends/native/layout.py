"""Where everything goes. It is worked out from the circuit alone, so the plan and the allocation cannot differ."""

from dataclasses import dataclass

from outrider.backends import Workload
from outrider.backends.native._native import MAX_CONV_TAPS, MAX_EXPERTS, MAX_HEAD_DIM, MAX_SHARED_DIM, SPAN_TOKENS
from outrider.backends.native.buffers import Buffers, assign_buffers, row_bytes
from outrider.backends.native.fusion import Instruction, fuse
from outrider.backends.native.storage import aligned, place_weights
from outrider.circuit import Entry, Value, ops
from outrider.errors import CheckpointError

# Room for the threads to share the keys of this many rows. Rows beyond it get the same result, from one thread each.
_SPLIT_ROWS = 8
_MOST_PARTIAL_BYTES = 16 << 20


@dataclass(frozen=True)
class Lowered:
    entry: Entry
    max_rows: int
    instructions: list[Instruction]
    buffers: Buffers
    output: slice  # of the scratch memory


class Layout:
    """Scratch memory holds the temporaries, which all entries share, then each entry's output, then attention's."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        entries = [entry for entry, _ in workload.entries.values()]
        for entry in entries:
            for value in entry.values:
                _check_limits(value)
        self.weights = place_weights(entries, workload.weights, workload.stored)
        self.weights_bytes = max(stored.end for stored in self.weights.values())

        programs = []
        for name, (entry, rows) in workload.entries.items():
            instructions = fuse(entry)
            programs.append((name, entry, rows, instructions, assign_buffers(entry, instructions, self.weights)))
        end = max(rows * buffers.row_bytes for _, _, rows, _, buffers in programs)
        self.entries: dict[str, Lowered] = {}
        for name, entry, rows, instructions, buffers in programs:
            start, end = end, end + rows * row_bytes(entry.output)
            self.entries[name] = Lowered(entry, rows, instructions, buffers, slice(start, end))
        self.partials = slice(end, end + _partial_bytes(entries, workload.max_context))
        self.scratch_bytes: int = self.partials.stop


def _partial_bytes(entries: list[Entry], max_context: int) -> int:
    row_floats = max(_partial_floats(value) for entry in entries for value in entry.values)
    return aligned(min(4 * row_floats * _SPLIT_ROWS * -(-max_context // SPAN_TOKENS), _MOST_PARTIAL_BYTES))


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
        case ops.StoreLatent(latents):
            check(latents.name, latents.latent_dim, "latent dimensions", MAX_HEAD_DIM)
            check(latents.name, latents.shared_dim, "shared key dimensions", MAX_SHARED_DIM)
        case ops.DeltaRule(h):
            check(h.name, h.key_dim, "dimensions per head", MAX_HEAD_DIM)
        case ops.CausalConv(window=window):
            check(window.name, window.taps, "taps", MAX_CONV_TAPS)
        case ops.Route():
            check("A layer", value.inputs[0].width, "experts", MAX_EXPERTS)
