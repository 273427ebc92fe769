"""Every byte that an engine reserves."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from outrider.backends import DiskUse, Split
from outrider.backends.registry import BACKENDS
from outrider.circuit import Circuit, Graph
from outrider.errors import ContextError
from outrider.loading.tower_plan import TowerPlan
from outrider.options import EngineOptions
from outrider.runner import Capacity, RunnerPlan, plan_runner
from outrider.sizes import format_size
from outrider.speculation.drafter import DrafterSpec
from outrider.state import StateDtype
from outrider.state.plan import PlanItem
from outrider.text import ImageSyntax
from outrider.text.overflow import TooManyTokens

_LEAST_MAPPED_SHARE = 32  # a 32nd of the experts is about what one token reads


class Use(NamedTuple):
    """What a plan takes of one memory."""

    total_bytes: int
    budget_bytes: int
    block_bytes: int

    @property
    def excess_bytes(self) -> int:
        return self.total_bytes - self.budget_bytes


class GpuBudget(NamedTuple):
    """A GPU's budget, and what it leaves to the CPU."""

    size_bytes: int
    split: Split = Split()


@dataclass(frozen=True)
class MemoryPlan:
    """The memory of a model, its drafters, its vision tower and its prefix cache, at one capacity."""

    circuit: Circuit
    options: EngineOptions
    drafters: tuple[DrafterSpec, ...]
    capacity: Capacity
    budget_bytes: int
    spare_bytes: int | None = None  # the room for mapped weights, beyond the least. None if all are resident
    gpu: GpuBudget | None = None  # with it, the sizes that do not name the GPU are the host's
    vision: TowerPlan | str = "it has no vision tower"  # or why the model sees no images
    lacks_tower_room: bool = False  # that is the reason
    passed_over: tuple[str, ...] = ()  # why the drafters that lie beside the model are not used

    @cached_property
    def target(self) -> RunnerPlan:
        graphs: dict[str, tuple[Graph, int]] = {}
        for drafter in self.drafters:
            graphs |= drafter.target_graphs(self.circuit, self.capacity)
        return self._plan(
            self.circuit, graphs, is_mapped=self.spare_bytes is not None, split=self.gpu and self.gpu.split
        )

    @cached_property
    def draft_models(self) -> dict[str, RunnerPlan]:
        """By the label of each drafter that has a model of its own."""
        return {spec.label: self._plan(spec.own_model.circuit, {}) for spec in self.drafters if spec.own_model}

    @property
    def drafter_names(self) -> list[str]:
        return [drafter.label for drafter in self.drafters]

    @property
    def image_syntax(self) -> ImageSyntax | str:
        """What a `PromptBuilder` takes as its `images`."""
        return self.vision if isinstance(self.vision, str) else self.vision.processor

    @property
    def block_bytes(self) -> int:
        return sum(plan.block_bytes for plan in (self.target, *self.draft_models.values()))

    @property
    def snapshot_bytes(self) -> int:
        """Less the one hidden state that an MTP head adds."""
        return sum(plan.snapshot_bytes for plan in (self.target, *self.draft_models.values()))

    @property
    def mapped_bytes(self) -> int:
        """The weights that stay on disk. Only the room for some of them counts in the total."""
        return self.target.mapped_bytes

    @property
    def items(self) -> tuple[PlanItem, ...]:
        return tuple(item for item in self._all_items if not item.is_on_gpu)

    @property
    def gpu_items(self) -> tuple[PlanItem, ...]:
        return tuple(item for item in self._all_items if item.is_on_gpu)

    @cached_property
    def _all_items(self) -> list[PlanItem]:
        weights, *others = self.target.items
        items = [
            weights,
            self._mapped_item(),
            *others,
            *(item for spec in self.drafters for item in spec.plan(self.target)),
        ]
        for label, plan in self.draft_models.items():
            items += [replace(item, name=f"{label.replace(' ', '_')}_{item.name}") for item in plan.items]
        blocks, on_gpu = self.capacity.cache_blocks, self._gpu_block_bytes
        cache = PlanItem(
            "prefix_cache", blocks * (self.block_bytes - on_gpu), f"{blocks:,} blocks, for KV and snapshots"
        )
        sampler = PlanItem("sampler", self.target.layout.sampler_bytes, f"{self.circuit.vocab_size:,} tokens")
        sampling = sum(plan.gpu.sampler_bytes for plan in (self.target, *self.draft_models.values()) if plan.gpu)
        items += [cache, replace(cache, bytes=blocks * on_gpu, is_on_gpu=True)]
        items += [sampler, replace(sampler, bytes=sampling, is_on_gpu=True)]
        items += () if isinstance(self.vision, str) else self.vision.items
        return [item for item in items if item.bytes]

    @property
    def _gpu_block_bytes(self) -> int:
        return sum(plan.gpu_block_bytes for plan in (self.target, *self.draft_models.values()))

    @property
    def total_bytes(self) -> int:
        return sum(item.bytes for item in self.items)

    @property
    def gpu_bytes(self) -> int:
        return sum(item.bytes for item in self.gpu_items)

    @property
    def uses(self) -> list[Use]:
        """Of each memory, a GPU's last."""
        first = Use(self.total_bytes, self.budget_bytes, self.block_bytes - self._gpu_block_bytes)
        return [first, Use(self.gpu_bytes, self.gpu.size_bytes, self._gpu_block_bytes)] if self.gpu else [first]

    @property
    def fits(self) -> bool:
        return all(use.excess_bytes <= 0 for use in self.uses)

    @property
    def cpu_work(self) -> tuple[str, ...]:
        """What a GPU leaves to the CPU, for people to read."""
        plans = self.target, *self.draft_models.values()
        return tuple(dict.fromkeys(work for plan in plans if plan.gpu for work in plan.gpu.cpu_work))

    @property
    def has_entry(self) -> bool:
        """Whether the weight cache would take the target's weights."""
        return self._disk_use(self.target) is not None

    @property
    def disk(self) -> list[DiskUse]:
        """The weight cache's entries, the target's first."""
        return [use for model in (self.target, *self.draft_models.values()) if (use := self._disk_use(model))]

    def check_length(self, prompt: list[int], room_for_output: int) -> None:
        if len(prompt) + room_for_output > self.capacity.max_context:
            raise self._overflow(len(prompt), is_exact=True)

    @contextmanager
    def tokenizing(self) -> Iterator[int]:
        """Gives the `most_tokens` of a prompt, and makes a `ContextError` of a text that is given up on."""
        try:
            yield self.capacity.max_context
        except TooManyTokens as error:
            raise self._overflow(error.count, is_exact=False) from None

    def _disk_use(self, model: RunnerPlan) -> DiskUse | None:
        plan_disk = BACKENDS[self.options.backend].plan_disk
        return plan_disk(model.layout) if plan_disk else None

    def _mapped_item(self) -> PlanItem:
        size_bytes, mapped = self.mapped_bytes, self.target.layout.workload.mapped
        room_bytes = min(size_bytes, size_bytes // _LEAST_MAPPED_SHARE + (self.spare_bytes or 0))
        kinds = sorted({"experts" if weight.stack_size else "embeddings" for weight in mapped}, reverse=True)
        detail = f"room for those in use, of {format_size(size_bytes)} of {' and '.join(kinds)} on disk"
        return PlanItem("mapped_weights", room_bytes, detail)

    def _overflow(self, num_tokens: int, *, is_exact: bool) -> ContextError:
        context, most = self.capacity.max_context, self.circuit.longest_context
        problem = "leaves no room for output in" if num_tokens == context else "is longer than"
        limit = "kv_tokens" if self.options.kv_tokens and not self.options.max_context else "max_context"
        fix = f"Shorten it, or raise {limit} (the model allows {most})." if context < most else "Shorten it."
        count = num_tokens if is_exact else f"over {num_tokens}"
        message = f"The prompt has {count} tokens, and {problem} the context of {context}. {fix}"
        return ContextError(message, num_tokens, context)

    def _plan(
        self,
        circuit: Circuit,
        more_graphs: dict[str, tuple[Graph, int]],
        *,
        is_mapped: bool = False,
        split: Split | None = None,
    ) -> RunnerPlan:
        keys = (state.storage for graph in circuit.graphs.values() for state in graph.states)
        formats = {key: StateDtype(getattr(self.options, key)) for key in keys if key}
        backend, precision = self.options.backend, self.options.precision
        return plan_runner(
            circuit, backend, precision, formats, self.capacity, more_graphs, is_mapped=is_mapped, split=split
        )
