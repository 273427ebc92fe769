"""All the memory that one model takes at a given capacity. A runner reserves exactly this."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache

from outrider.backends import BLOCK_TOKENS, GpuUse, Layout, Split, Workload
from outrider.backends.formats import choose_formats
from outrider.backends.registry import BACKENDS
from outrider.circuit import DRAFT, FORWARD, LOGITS, Circuit, Graph, Weight, ops
from outrider.circuit.states import Formats
from outrider.state import KvInputs, StateInputs, StatePlan, VerifyInputs, plan_state
from outrider.state.plan import PlanItem, split_pools

_LEAST_LOGIT_ROWS = 32
_PROMPT_END_ROWS = 16


@dataclass(frozen=True)
class Capacity:
    """How much an engine can run at once."""

    max_context: int
    max_seqs: int
    prefill_chunk: int
    kv_blocks: int
    max_draft_tokens: int = 0
    cache_blocks: int = 0  # the prefix cache's share of the KV pool, beyond `kv_blocks`
    image_rows: int = 0  # how far a step may grow, to hold all of an image whose tokens see each other

    @property
    def log_rows(self) -> int:
        """The verify pool's rows per slot. They also let a prompt's last step leave a snapshot short of its end."""
        return self.max_draft_tokens + 1 if self.max_draft_tokens else _PROMPT_END_ROWS * bool(self.cache_blocks)

    @property
    def step_rows(self) -> int:
        return self.prefill_chunk + self.image_rows + self.max_seqs * (1 + self.max_draft_tokens)


@dataclass(frozen=True)
class RunnerPlan:
    """The sizes of one model's weights, scratch memory and pools."""

    circuit: Circuit  # with a draft graph only if the head runs
    capacity: Capacity
    layout: Layout
    state: StatePlan
    state_without_cache: StatePlan
    gpu: GpuUse | None = None

    @property
    def block_bytes(self) -> int:
        """What one block number stands for, in all pools."""
        return sum(pool.entry_bytes for pool in self.state.items if pool.is_paged)

    @property
    def gpu_block_bytes(self) -> int:
        return sum(pool.entry_bytes for pool in self.state.items if pool.is_paged and pool.is_on_gpu)

    @property
    def snapshot_bytes(self) -> int:
        """The states in one slot, in all pools."""
        return sum(pool.entry_bytes for pool in self.state.items if pool.graph and not pool.is_paged)

    @property
    def weights_format(self) -> str:
        return self.layout.weights_format

    @cached_property
    def mapped_bytes(self) -> int:
        return sum(map(self.layout.weight_size_bytes, self.layout.workload.mapped))

    @property
    def resident_bytes(self) -> int:
        """Of the weights, on the host."""
        return self.gpu.host_weights_bytes if self.gpu else self.layout.weights_bytes - self.mapped_bytes

    @property
    def items(self) -> tuple[PlanItem, ...]:
        """All but the prefix cache's blocks, and the room for mapped weights."""
        source, apart = self.circuit.draft_source, self._published_bytes
        weights = self.weights_format + (
            f", with {source or 'the MTP head'}" if self.circuit.draft and not apart else ""
        )
        rows = f"{self.capacity.step_rows:,} rows per step"
        items = [
            PlanItem("weights", self.resident_bytes - apart, f"resident; {weights}" if self.mapped_bytes else weights),
            *([PlanItem("drafter", apart, source)] if apart else []),
            PlanItem("scratch", self.layout.scratch_bytes, rows),
        ]
        if self.gpu:
            items.append(PlanItem("weights", self.gpu.weights_bytes, weights, is_on_gpu=True))
            items.append(PlanItem("scratch", self.gpu.scratch_bytes, rows, is_on_gpu=True))
        return (*items, *self.state_without_cache.items)

    @property
    def _published_bytes(self) -> int:
        """The resident weights that a published drafter adds. A GPU's plan does not tell them apart."""
        if not self.circuit.draft_source or self.gpu:
            return 0
        workload, circuit = self.layout.workload, self.circuit
        weights = {weight for graph, _ in workload.graphs.values() for weight in graph.weights} - workload.mapped
        return sum(map(self.layout.weight_size_bytes, weights - {*circuit.forward.weights, *circuit.logits.weights}))


def plan_runner(
    circuit: Circuit,
    backend: str,
    weights: str,
    formats: Formats,
    capacity: Capacity,
    more_graphs: Mapping[str, tuple[Graph, int]],
    *,
    is_mapped: bool = False,
    split: Split | None = None,
) -> RunnerPlan:
    """`more_graphs` are those that drafters run on this model, each with the most rows that it takes."""
    if DRAFT not in more_graphs:
        circuit = circuit.without_head()
    wide_forward = circuit.wide_forward if circuit.draft_width > circuit.width else None
    graphs = {
        FORWARD: (wide_forward or circuit.forward, capacity.step_rows),
        LOGITS: (circuit.logits, max(capacity.max_seqs, _LEAST_LOGIT_ROWS)),
        **more_graphs,
    }
    verify = VerifyInputs(capacity.max_seqs, capacity.log_rows - 1) if capacity.log_rows else None
    pools = [KvInputs(capacity.kv_blocks + extra, BLOCK_TOKENS) for extra in (capacity.cache_blocks, 0)]
    states = [plan_state(circuit, StateInputs(formats, capacity.max_seqs, verify, kv, draft_kv=kv)) for kv in pools]
    precision, stored = choose_formats(weights, circuit.stored)
    mapped = _mappable(tuple(graph for graph, _ in graphs.values())) if is_mapped else frozenset()
    kind, sizes = BACKENDS[backend], (capacity.max_context, stored, mapped, capacity.max_seqs)
    layout = kind.plan(Workload(graphs, precision, formats, *sizes, split or Split()))
    gpu = kind.gpu.use(layout) if kind.gpu else None
    state, state_without_cache = (split_pools(each, gpu.cpu_states) if gpu else each for each in states)
    return RunnerPlan(circuit, capacity, layout, state, state_without_cache, gpu)


@lru_cache(maxsize=2)
def _mappable(graphs: tuple[Graph, ...]) -> frozenset[Weight]:
    """The weights of which a token reads only a part: routed experts, and embeddings that are not also the LM head."""
    in_part: set[Weight] = set()
    whole: set[Weight] = set()
    for op in (value.op for graph in graphs for value in graph.values):
        weights = (setting for setting in vars(op).values() if isinstance(setting, Weight))
        (in_part if isinstance(op, ops.Embed | ops.NgramEmbed | ops.Experts) else whole).update(weights)
    return frozenset(in_part - whole)
