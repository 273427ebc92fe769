"""Every byte that an engine reserves."""

from dataclasses import dataclass
from functools import cached_property

from outrider.circuit import Circuit
from outrider.engine import Sampling
from outrider.options import EngineOptions
from outrider.runner import Capacity, RunnerPlan, plan_runner
from outrider.state.plan import PlanItem


@dataclass(frozen=True)
class MemoryPlan:
    circuit: Circuit
    options: EngineOptions
    capacity: Capacity
    budget_bytes: int

    @cached_property
    def target(self) -> RunnerPlan:
        return plan_runner(self.circuit, self.options, self.capacity)

    @property
    def items(self) -> tuple[PlanItem, ...]:
        vocab_size = self.circuit.vocab_size
        return *self.target.items, PlanItem("sampler", Sampling.scratch_bytes(vocab_size), f"{vocab_size:,} tokens")

    @property
    def total_bytes(self) -> int:
        return sum(item.bytes for item in self.items)
