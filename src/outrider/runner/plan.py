"""All the memory that one model takes at a given capacity. A runner reserves exactly this."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from outrider.backends import Workload
from outrider.backends.native import BLOCK_TOKENS, Layout
from outrider.circuit import Circuit, Entry, Role
from outrider.runner.head import head_entries
from outrider.state import KvInputs, StateDtype, StateInputs, StatePlan, VerifyInputs, plan_state
from outrider.state.plan import PlanItem

_LEAST_LOGIT_ROWS = 32


@dataclass(frozen=True)
class Capacity:
    max_context: int
    max_seqs: int
    prefill_chunk: int
    kv_blocks: int
    max_draft_tokens: int = 0

    @property
    def step_rows(self) -> int:
        return self.prefill_chunk + self.max_seqs * (1 + self.max_draft_tokens)


@dataclass(frozen=True)
class RunnerPlan:
    circuit: Circuit  # with a draft entry only if the head runs
    capacity: Capacity
    draft_vocab: int | None
    layout: Layout
    state: StatePlan

    @property
    def weights_format(self) -> str:
        """Of a file that runs as stored, it lists the types, the bulkiest first."""
        if not self.layout.workload.stored:
            return self.layout.workload.weights
        sizes: Counter[str] = Counter()
        for weight, place in self.layout.weights.items():
            if place.format and weight.role is not Role.DRAFT_VOCABULARY:
                is_kept = weight in self.layout.workload.stored
                sizes[place.format.name if is_kept else place.format.name.lower()] += place.end - place.data.start
        return f"stored {' + '.join(name for name, _ in sizes.most_common())}"

    @property
    def items(self) -> tuple[PlanItem, ...]:
        weights = self.weights_format + (", with the MTP head" if self.draft_vocab else "")
        return (
            PlanItem("weights", self.layout.weights_bytes, weights),
            PlanItem("scratch", self.layout.scratch_bytes, f"{self.capacity.step_rows:,} rows per step"),
            *self.state.items,
        )


def plan_runner(
    circuit: Circuit, weights: str, formats: Mapping[str, StateDtype], capacity: Capacity, draft_vocab: int | None
) -> RunnerPlan:
    """`draft_vocab` counts the rows that the MTP head scores. None leaves the head out."""
    entries: dict[str, tuple[Entry, int]] = {
        "forward": (circuit.forward, capacity.step_rows),
        "logits": (circuit.logits, max(capacity.max_seqs, _LEAST_LOGIT_ROWS)),
    }
    if draft_vocab:
        waiting_rows = capacity.max_seqs * (capacity.max_draft_tokens + 2)
        entries |= head_entries(circuit, draft_vocab, capacity.max_seqs, capacity.step_rows + waiting_rows)
    else:
        circuit = replace(circuit, draft=None)
    kv = KvInputs(capacity.kv_blocks, BLOCK_TOKENS)
    verify = VerifyInputs(capacity.max_seqs, capacity.max_draft_tokens) if capacity.max_draft_tokens else None
    state = plan_state(circuit, StateInputs(formats, capacity.max_seqs, verify, kv, draft_kv=kv))
    precision, stored = ("q8", circuit.stored) if weights == "auto" else (weights, {})
    layout = Layout(Workload(entries, precision, formats, capacity.max_context, stored))
    return RunnerPlan(circuit, capacity, draft_vocab, layout, state)
