"""The state plan: a pure function from a circuit's declarations to the size of every pool."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from outrider.checks import whole_number
from outrider.circuit import DRAFT, FORWARD, Circuit
from outrider.circuit.states import POOLS, StateDtype

VERIFY_POOL = "verify"  # each slot's log of the rows that may yet be dropped
HIDDEN_POOL = "verify_hidden"  # the hidden states that an MTP head has yet to read
_ON_CPU = "cpu_"  # begins the name of the host's part of a pool that is split
_FLOAT_BYTES = 4


@dataclass(frozen=True)
class KvInputs:
    """The size of a pool of KV blocks."""

    blocks: int
    block_size: int  # tokens

    def __post_init__(self) -> None:
        whole_number(0)("blocks", self.blocks)
        whole_number(1)("block_size", self.block_size)


@dataclass(frozen=True)
class VerifyInputs:
    """The size of the verify pool, which logs draft rows until they are accepted."""

    slots: int
    max_draft_tokens: int

    def __post_init__(self) -> None:
        whole_number(0)("slots", self.slots)
        whole_number(0)("max_draft_tokens", self.max_draft_tokens)


@dataclass(frozen=True)
class StateInputs:
    """What to plan for.

    `formats` has a dtype for each key that the circuit names. A part that is None leaves its pools out.
    """

    formats: Mapping[str, StateDtype]
    slots: int
    verify: VerifyInputs | None = None
    kv: KvInputs | None = None
    draft_kv: KvInputs | None = None

    def __post_init__(self) -> None:
        whole_number(0)("slots", self.slots)


@dataclass(frozen=True)
class PlanItem:
    """A line of a memory plan."""

    name: str
    bytes: int
    detail: str
    is_on_gpu: bool = field(default=False, repr=False, kw_only=True)  # where a backend has two memories


@dataclass(frozen=True)
class Pool(PlanItem):
    """`count` equal entries (blocks or slots). An entry holds all layers, so it is copied or freed in one piece."""

    count: int
    entry_bytes: int
    parts: Mapping[str, range] = field(repr=False)  # each state's bytes within an entry, by its name
    graph: str | None = field(default=None, repr=False)  # whose states it keeps; None for the verify pools
    is_paged: bool = field(default=False, repr=False)  # its entries are blocks, and not slots

    @property
    def kind(self) -> str:
        """Its name, whichever memory it is in."""
        return self.name.removeprefix(_ON_CPU)


@dataclass(frozen=True)
class StatePlan:
    """The pools that hold a model's state."""

    items: tuple[Pool, ...]

    @property
    def total_bytes(self) -> int:
        return sum(item.bytes for item in self.items)


def plan_state(circuit: Circuit, inputs: StateInputs) -> StatePlan:
    """Sizes a model's pools, and reads no weights. A pool that the model has no use for is left out."""
    pools = _state_pools(circuit, FORWARD, inputs, inputs.kv)
    if inputs.verify:
        slots, rows = inputs.verify.slots, inputs.verify.max_draft_tokens + 1
        logs = {state.name: rows * state.log_floats * _FLOAT_BYTES for state in circuit.forward.states}
        if logs := {name: size for name, size in logs.items() if size}:
            pools.append(_pool(VERIFY_POOL, slots, logs))
        if circuit.draft:  # one verify's rows, and the row before them
            pools.append(_pool(HIDDEN_POOL, slots, {"hidden": (rows + 1) * circuit.draft_width * _FLOAT_BYTES}))
    if circuit.draft:
        pools += _state_pools(circuit, DRAFT, inputs, inputs.draft_kv)
    return StatePlan(tuple(pools))


def split_pools(plan: StatePlan, cpu_states: Collection[str]) -> StatePlan:
    """Puts the pools on a GPU, but for those states, which get pools on the host with the same numbers."""
    pools = []
    for pool in plan.items:
        for name, is_on_gpu in ((pool.name, True), (_ON_CPU + pool.name, False)):
            if sizes := {state: len(part) for state, part in pool.parts.items() if (state in cpu_states) != is_on_gpu}:
                own = _pool(name, pool.count, sizes, pool.graph)
                pools.append(replace(own, detail=pool.detail, is_paged=pool.is_paged, is_on_gpu=is_on_gpu))
    return StatePlan(tuple(pools))


def _state_pools(circuit: Circuit, graph: str, inputs: StateInputs, kv: KvInputs | None) -> list[Pool]:
    pools, own = [], circuit.forward.states if graph == FORWARD else circuit.draft_states
    for kind in POOLS:
        states = [state for state in own if state.pool == kind]
        sizes = {state.name: state.size_bytes(inputs.formats) for state in states}
        name = kind if graph == FORWARD else f"{graph}_{kind}"
        if states and not states[0].is_paged:
            pools.append(_pool(name, inputs.slots, sizes, graph))
        elif states and kv:
            block_sizes = {state: size * kv.block_size for state, size in sizes.items()}
            pools.append(_pool(name, kv.blocks, block_sizes, graph, kv.block_size))
    return pools


def _pool(
    name: str, count: int, sizes: Mapping[str, int], graph: str | None = None, block_size: int | None = None
) -> Pool:
    parts, end = {}, 0
    for state, size in sizes.items():
        parts[state] = range(end, end + size)
        end += size + -size % _FLOAT_BYTES
    plural = "" if count == 1 else "s"
    detail = f"{count:,} block{plural} of {block_size} tokens" if block_size else f"{count:,} slot{plural}"
    return Pool(name, count * end, detail, count, end, parts, graph, is_paged=bool(block_size))
