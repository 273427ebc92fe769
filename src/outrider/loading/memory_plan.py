"""Every byte that an engine reserves."""

from dataclasses import dataclass
from functools import cached_property

from outrider.circuit import Circuit
from outrider.engine import Sampling
from outrider.errors import ContextError
from outrider.loading.drafters import Drafters
from outrider.options import EngineOptions
from outrider.runner import Capacity, RunnerPlan, plan_runner
from outrider.speculation import DraftFixed
from outrider.speculation.ngram import NgramProposer
from outrider.state import StateDtype
from outrider.state.plan import PlanItem


@dataclass(frozen=True)
class MemoryPlan:
    circuit: Circuit
    options: EngineOptions
    drafters: Drafters
    capacity: Capacity
    budget_bytes: int

    @cached_property
    def target(self) -> RunnerPlan:
        return self._plan(self.circuit, self.drafters.head_vocab)

    @cached_property
    def draft_model(self) -> RunnerPlan | None:
        return self._plan(self.drafters.model, None) if self.drafters.model else None

    @property
    def block_bytes(self) -> int:
        return self.target.block_bytes + (self.draft_model.block_bytes if self.draft_model else 0)

    @property
    def items(self) -> tuple[PlanItem, ...]:
        items = list(self.target.items)
        if self.drafters.head_vocab:
            items.append(DraftFixed.plan(self.target))
        if self.drafters.ngram:
            items.append(NgramProposer.plan(self.capacity))
        if self.draft_model:
            items += [PlanItem(f"draft_model_{item.name}", item.bytes, item.detail) for item in self.draft_model.items]
        cache_blocks = self.capacity.cache_blocks
        items.append(
            PlanItem("prefix_cache", cache_blocks * self.block_bytes, f"{cache_blocks:,} blocks, for KV and snapshots")
        )
        vocab_size = self.circuit.vocab_size
        items.append(PlanItem("sampler", Sampling.scratch_bytes(vocab_size), f"{vocab_size:,} tokens"))
        return tuple(item for item in items if item.bytes)

    @property
    def total_bytes(self) -> int:
        return sum(item.bytes for item in self.items)

    def check_length(self, prompt: list[int], room_for_output: int) -> None:
        context, most = self.capacity.max_context, self.circuit.max_context
        if len(prompt) + room_for_output <= context:
            return
        problem = "leaves no room for output in" if len(prompt) == context else "is longer than"
        limit = "kv_tokens" if self.options.kv_tokens and not self.options.max_context else "max_context"
        fix = f"Shorten it, or raise {limit} (the model allows {most})." if context < most else "Shorten it."
        raise ContextError(f"The prompt has {len(prompt)} tokens, and {problem} the context of {context}. {fix}")

    def _plan(self, circuit: Circuit, draft_vocab: int | None) -> RunnerPlan:
        formats = {key: StateDtype(getattr(self.options, key)) for key in ("kv_cache_dtype", "ssm_h_storage")}
        return plan_runner(circuit, self.options.backend, self.options.precision, formats, self.capacity, draft_vocab)
