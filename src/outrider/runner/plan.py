"""All the memory that one model takes at a given capacity. A runner reserves exactly this."""

from dataclasses import dataclass

from outrider.backends import Workload
from outrider.backends.native import BLOCK_TOKENS, Layout
from outrider.circuit import Circuit
from outrider.options import EngineOptions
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
    circuit: Circuit
    capacity: Capacity
    layout: Layout
    state: StatePlan

    @property
    def items(self) -> tuple[PlanItem, ...]:
        return (
            PlanItem("weights", self.layout.weights_bytes, self.layout.workload.weights),
            PlanItem("scratch", self.layout.scratch_bytes, f"{self.capacity.step_rows:,} rows per step"),
            *self.state.items,
        )


def plan_runner(circuit: Circuit, options: EngineOptions, capacity: Capacity) -> RunnerPlan:
    formats = {key: StateDtype(getattr(options, key)) for key in ("kv_cache_dtype", "ssm_h_storage")}
    entries = {
        "forward": (circuit.forward, capacity.step_rows),
        "logits": (circuit.logits, max(capacity.max_seqs, _LEAST_LOGIT_ROWS)),
    }
    weights = "q8" if options.weights == "auto" else options.weights
    inputs = StateInputs(
        formats=formats,
        slots=capacity.max_seqs,
        verify=VerifyInputs(capacity.max_seqs, capacity.max_draft_tokens) if capacity.max_draft_tokens else None,
        kv=KvInputs(capacity.kv_blocks, BLOCK_TOKENS),
    )
    layout = Layout(Workload(entries, weights, formats, capacity.max_context))
    return RunnerPlan(circuit, capacity, layout, plan_state(circuit, inputs))
