"""Plans a model with its drafters. One that merely lies beside it may cost memory that is spare, and nothing else."""

from dataclasses import replace

from outrider.checkpoints.drafters import DrafterName, find_drafters, names_another_model
from outrider.errors import CheckpointError, OptionError
from outrider.loading.drafters import DrafterFiles
from outrider.loading.fit import fit_memory
from outrider.loading.memory_plan import MemoryPlan
from outrider.loading.model_files import ModelFiles
from outrider.loading.spare_fit import fit_spare
from outrider.loading.tower_fit import fit_tower
from outrider.models.drafters.fitting import MisfitError
from outrider.options import EngineOptions
from outrider.speculation.drafters.head_spec import HEAD_MODE

_MOST_TRIED = 8  # a folder may hold the drafters of many models


class DrafterFit:
    """Chooses the drafters and the plan, and again whenever the weights' files bring news."""

    def __init__(self, files: ModelFiles, options: EngineOptions) -> None:
        files.use_adapter(options.lora)
        self._files, self._options = files, options
        self._faults: dict[DrafterName, str] = {}  # of those that were found, and passed over
        self.lacks_own_head = False  # its config promises one, and its tensors are not there
        self.fit()

    def fit(self) -> None:
        named = DrafterFiles.open(self._files, self._options)
        if self.lacks_own_head and not (named.head or named.published):
            named = named.without_head()
        self.drafting, plan = self._with_found(named) or (named, self._plan_without_found(named))
        self.plan = fit_spare(replace(plan, passed_over=tuple(self._faults.values())) if self._faults else plan)
        self._files.use_images(plan.image_syntax)

    def pass_over(self, error: CheckpointError) -> str:
        """Plans again without the published drafter, and gives the warning. For one that was named, it raises."""
        assert self.drafting.published
        if self._options.draft_head:
            raise error
        warning = self._note(self.drafting.published.name, error)
        self.fit()
        return warning

    def _with_found(self, named: DrafterFiles) -> tuple[DrafterFiles, MemoryPlan] | None:
        options, plain = self._options, None
        for name in self._candidates(named):
            plain = plain or self._plan(named, replace(options, speculate="auto", draft_vocab=None))
            try:
                drafting = named.with_published(self._files, name)
                return drafting, self._plan_beside(plain, drafting)
            except (CheckpointError, OptionError) as error:
                # In a folder of many models, another's drafter is no fault.
                if not (isinstance(error, MisfitError) and names_another_model(name, self._files.checkpoint)):
                    self._note(name, error)
        return None

    def _candidates(self, named: DrafterFiles) -> list[DrafterName]:
        options, has_head = self._options, bool(named.circuit.draft)
        is_open = options.speculate == "auto" or (options.speculate == HEAD_MODE and not has_head)
        if not is_open or not options.draft_depth or options.draft_head or options.draft_model:
            return []
        try:
            names = find_drafters(self._files.checkpoint)
        except CheckpointError:  # the model is here, whatever is wrong with the rest of the Hub's cache
            return []
        names = [name for name in names if not (has_head and name.is_mtp_file)][:_MOST_TRIED]
        return [name for name in names if name not in self._faults]

    def _plan_beside(self, plain: MemoryPlan, drafting: DrafterFiles) -> MemoryPlan:
        """It keeps the context, the slots, the tower, the resident weights and most of the cache of the plain plan."""
        options, capacity = self._options, plain.capacity
        if options.speculate == HEAD_MODE:  # it was asked for
            return self._plan(drafting, options)
        drafting.choose(self._files.name, options)  # its refusals are not for lack of room
        kept = replace(options, max_context=capacity.max_context, max_seqs=capacity.max_seqs)
        try:
            plan = self._plan(drafting, kept, plain.budget_bytes)
        except OptionError:
            plan = None
        if not plan or not _costs_only_spare_memory(plain, plan):
            raise OptionError("The memory budget has no room to spare. To make room for it, name it as draft_head.")
        return replace(plan, options=options)

    def _plan_without_found(self, named: DrafterFiles) -> MemoryPlan:
        try:
            return self._plan(named, self._options)
        except OptionError as error:  # the options may have counted on a drafter that was passed over
            raise OptionError(" ".join([str(error), *self._faults.values()])) from None

    def _plan(self, drafting: DrafterFiles, options: EngineOptions, budget: int | None = None) -> MemoryPlan:
        drafters = drafting.choose(self._files.name, options)
        return fit_tower(self._files, fit_memory(drafting.circuit, options, drafters, budget), drafters)

    def _note(self, name: DrafterName, error: Exception) -> str:
        self._faults[name] = f"The drafter {name.name} lies beside the model, but is not used. {error}"
        return self._faults[name]


def _costs_only_spare_memory(plain: MemoryPlan, plan: MemoryPlan) -> bool:
    def cache_bytes(each: MemoryPlan) -> int:
        return each.capacity.cache_blocks * each.block_bytes

    def image_tokens(each: MemoryPlan) -> int:
        return 0 if isinstance(each.vision, str) else each.vision.processor.max_tokens

    return (
        (plain.mapped_bytes > 0 or not plan.mapped_bytes)
        and (plan.gpu and plan.gpu.split) == (plain.gpu and plain.gpu.split)
        and image_tokens(plan) == image_tokens(plain)
        and 2 * cache_bytes(plan) >= cache_bytes(plain)
    )
