"""From a model's name to an engine. Whatever can be refused is refused before a weight is read."""

import logging
import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

from outrider.backends import Backend
from outrider.backends.registry import BACKENDS
from outrider.checkpoints import TensorStore
from outrider.engine import Engine
from outrider.errors import CheckpointError
from outrider.loading.cache_setup import check_cache_dir, open_cache
from outrider.loading.drafter_fit import DrafterFit
from outrider.loading.drafters import check_vocabulary, has_head_tensors
from outrider.loading.fit import memory_warnings
from outrider.loading.gpu_budget import check_gpu_room
from outrider.loading.memory_plan import MemoryPlan
from outrider.loading.model_files import ModelFiles
from outrider.loading.progress import Progress, Update
from outrider.loading.stored import warn_of_widening
from outrider.loading.tower_fit import download_tower
from outrider.loading.trained_head import StoreWithHead, Target
from outrider.options import EngineOptions
from outrider.runner import Runner
from outrider.speculation.drafter import Parts
from outrider.speculation.experts import WeightsRead
from outrider.speculation.speculator import Speculator


@dataclass(frozen=True)
class Loaded:
    """An engine that is ready for its first request."""

    plan: MemoryPlan
    backend: Backend
    engine: Engine


def open_model(model: str | os.PathLike[str], options: EngineOptions) -> ModelFiles:
    """Opens a model that is to be loaded. Options that this machine cannot meet are refused before any download."""
    open_backend(options)
    return ModelFiles(model, options.chat_template, options.revision)


def plan_memory(files: ModelFiles, options: EngineOptions) -> MemoryPlan:
    """What `load` would reserve, from the configs alone."""
    return DrafterFit(files, options).plan


def load(files: ModelFiles, options: EngineOptions, progress: Progress) -> Loaded:
    """Downloads and reads the weights, and builds the engine around them."""
    backend = open_backend(options)
    if options.draft_model and options.draft_depth:
        check_vocabulary(files.draft_model(options.draft_model), files)
    fit = DrafterFit(files, options)
    drafting, plan = fit.drafting, fit.plan
    if plan.gpu:
        check_gpu_room(plan, backend.memory.available_bytes())
    for warning in memory_warnings(plan):
        logging.getLogger(__name__).warning("%s", warning)
    with ExitStack() as stores:
        with progress.bar("Downloading", in_bytes=True) as on_download:
            store = stores.enter_context(files.open_tensors(on_download))
            if head := drafting.head:
                head.check_target(Target.of(files.name, drafting.circuit, store))
                store = StoreWithHead(store, stores.enter_context(head.open_tensors(drafting.circuit)))
            own_stores = {
                spec.label: stores.enter_context(drafting.model.open_tensors(on_download))
                for spec in plan.drafters
                if spec.own_model and drafting.model
            }
        for checkpoint in (files.checkpoint, *(spec.own_model.checkpoint for spec in plan.drafters if spec.own_model)):
            warn_of_widening(checkpoint)
        fit.lacks_own_head = bool(files.circuit.draft) and not has_head_tensors(files.circuit, store)
        has_new_types = any(model and model.checkpoint.declared_block_type for model in (files, drafting.model))
        if has_new_types or (fit.lacks_own_head and plan.target.circuit.draft and not drafting.head):
            fit.fit()
        plan, store = _add_published(fit, store, stores, progress)
        with progress.bar("Downloading", in_bytes=True) as on_download:
            plan = download_tower(files, plan, on_download)
        with progress.bar("Loading", in_bytes=True) as update:
            target, own = _read_weights(backend, plan, store, own_stores, update)
    return Loaded(plan, backend, _assemble(files, plan, target, own))


def open_backend(options: EngineOptions) -> Backend:
    check_cache_dir(options)
    return BACKENDS[options.backend].open(options.device, options.threads, options.chosen_arithmetic)


def _add_published(
    fit: DrafterFit, store: TensorStore, stores: ExitStack, progress: Progress
) -> tuple[MemoryPlan, TensorStore]:
    """The plan and the tensors, with those of any published drafter that turns out to be sound."""
    while published := fit.drafting.published:
        try:
            with progress.bar("Downloading", in_bytes=True) as on_download:
                own, circuit = published.open_tensors(fit.plan.circuit, on_download)
        except CheckpointError as error:
            logging.getLogger(__name__).warning("%s", fit.pass_over(error))
        else:
            warn_of_widening(published.checkpoint)
            return replace(fit.plan, circuit=circuit), StoreWithHead(store, stores.enter_context(own))
    return fit.plan, store


def _read_weights(
    backend: Backend, plan: MemoryPlan, store: TensorStore, own_stores: dict[str, TensorStore], update: Update
) -> tuple[Runner, dict[str, Runner]]:
    """The target's runner, and by their labels, those of the drafters that have a model."""
    on_loaded = counter(update, sum(model.layout.weights_bytes for model in (plan.target, *plan.draft_models.values())))
    target = Runner(backend, plan.target, store, on_loaded)
    return target, {
        label: Runner(backend, own, own_stores[label], on_loaded) for label, own in plan.draft_models.items()
    }


def _assemble(files: ModelFiles, plan: MemoryPlan, target: Runner, own: dict[str, Runner]) -> Engine:
    tokenizer, vocab_size = files.tokenizer, plan.circuit.vocab_size
    num_tokens = min(tokenizer.size, vocab_size) if tokenizer else vocab_size
    added_tokens = tokenizer.added_token_ids if tokenizer else []
    warned: set[str] = set()
    drafters = [
        spec.build(Parts(target, own.get(spec.label), num_tokens, added_tokens, warned)) for spec in plan.drafters
    ]
    clock = partial(_steady_seconds, [target, *own.values()])
    speculator = Speculator(drafters, vocab_size, plan.options.draft_tokens, clock, WeightsRead.of(plan.circuit))
    return Engine(target, num_tokens, speculator, open_cache(plan.options, target, drafters, warned))


def _steady_seconds(runners: list[Runner]) -> float:
    """A clock that stops for setting up. One pause of a GPU's compiler would make drafts seem too slow ever to pay."""
    return time.perf_counter() - sum(runner.model.setup_seconds for runner in runners)


def counter(update: Update, total: int) -> Callable[[int], None]:
    done = 0

    def add(amount: int) -> None:
        nonlocal done
        done += amount
        update(done, total)

    return add
