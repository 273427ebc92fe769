"""All the memory that one model takes at a given capacity. A runner reserves exactly this."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from outrider.backends import Workload
from outrider.backends.native import BLOCK_TOKENS, Layout
from outrider.backends.torch.layout import TorchLayout
from outrider.circuit import DRAFT, Circuit, Graph, Role
from outrider.runner.head import head_graphs
from outrider.state import KvInputs, StateDtype, StateInputs, StatePlan, VerifyInputs, plan_state
from outrider.state.plan import PlanItem

_LEAST_LOGIT_ROWS = 32
_PROMPT_END_ROWS = 16


@dataclass(frozen=True)
class Capacity:
    max_context: int
    max_seqs: int
    prefill_chunk: int
    kv_blocks: int
    max_draft_tokens: int = 0
    cache_blocks: int = 0  # the prefix cache's share of the KV pool, beyond `kv_blocks`

    @property
    def log_rows(self) -> int:
        """The verify pool's rows per slot. They also let a prompt's last step leave a snapshot short of its end."""
        return self.max_draft_tokens + 1 if self.max_draft_tokens else _PROMPT_END_ROWS * bool(self.cache_blocks)

    @property
    def step_rows(self) -> int:
        return self.prefill_chunk + self.max_seqs * (1 + self.max_draft_tokens)


@dataclass(frozen=True)
class RunnerPlan:
    circuit: Circuit  # with a draft graph only if the head runs
    capacity: Capacity
    draft_vocab: int | None
    layout: Layout | TorchLayout
    state: StatePlan
    state_without_cache: StatePlan

    @property
    def block_bytes(self) -> int:
        """What one block number stands for, in all pools."""
        return sum(pool.entry_bytes for pool in self.state.items if pool.name in ("kv", "draft_kv"))

    @property
    def weights_format(self) -> str:
        """Of a file that runs as stored, it lists the types, the bulkiest first."""
        if isinstance(self.layout, TorchLayout) or not self.layout.workload.stored:
            return self.layout.workload.weights
        sizes: Counter[str] = Counter()
        for weight, place in self.layout.weights.items():
            if place.format and weight.role is not Role.DRAFT_VOCABULARY:
                is_kept = weight in self.layout.workload.stored
                sizes[place.format.name if is_kept else place.format.name.lower()] += place.end - place.data.start
        return f"stored {' + '.join(name for name, _ in sizes.most_common())}"

    @property
    def items(self) -> tuple[PlanItem, ...]:
        """All but the prefix cache's blocks."""
        weights = self.weights_format + (", with the MTP head" if self.draft_vocab else "")
        return (
            PlanItem("weights", self.layout.weights_bytes, weights),
            PlanItem("scratch", self.layout.scratch_bytes, f"{self.capacity.step_rows:,} rows per step"),
            *self.state_without_cache.items,
        )


def plan_runner(
    circuit: Circuit,
    backend: str,
    weights: str,
    formats: Mapping[str, StateDtype],
    capacity: Capacity,
    draft_vocab: int | None,
) -> RunnerPlan:
    """`draft_vocab` counts the rows that the MTP head scores. None leaves the head out."""
    graphs: dict[str, tuple[Graph, int]] = {
        "forward": (circuit.forward, capacity.step_rows),
        "logits": (circuit.logits, max(capacity.max_seqs, _LEAST_LOGIT_ROWS)),
    }
    if draft_vocab:
        waiting_rows = capacity.max_seqs * (capacity.max_draft_tokens + 2)
        graphs |= head_graphs(circuit, draft_vocab, capacity.max_seqs, capacity.step_rows + waiting_rows)
    else:
        circuit = circuit.without(DRAFT)
    verify = VerifyInputs(capacity.max_seqs, capacity.log_rows - 1) if capacity.log_rows else None
    pools = [KvInputs(capacity.kv_blocks + extra, BLOCK_TOKENS) for extra in (capacity.cache_blocks, 0)]
    states = [plan_state(circuit, StateInputs(formats, capacity.max_seqs, verify, kv, draft_kv=kv)) for kv in pools]
    precision, stored = ("q8", circuit.stored) if weights == "auto" else (weights, {})
    workload = Workload(graphs, precision, formats, capacity.max_context, stored)
    layout = TorchLayout(workload) if backend == "torch" else Layout(workload)
    return RunnerPlan(circuit, capacity, draft_vocab, layout, *states)
