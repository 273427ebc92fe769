"""From a model's name to an engine. Whatever can be refused is refused before a weight is read."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace

from outrider.backends import Backend
from outrider.backends.native import Device, NativeBackend, open_device
from outrider.checkpoints import Checkpoint, TensorStore, open_checkpoint
from outrider.circuit import Circuit
from outrider.engine import Engine, Sampling
from outrider.models import build_circuit
from outrider.options import EngineOptions
from outrider.runner import Runner
from outrider.service.cache_setup import check_cache_dir, open_cache
from outrider.service.drafters import check_vocabulary, choose_drafters, has_head_tensors
from outrider.service.fit import fit_memory
from outrider.service.memory_plan import MemoryPlan
from outrider.service.progress import Progress, Update
from outrider.service.prompts import Prompts
from outrider.service.stored import with_stored_types
from outrider.service.torch_device import open_torch
from outrider.service.trained_head import StoreWithHead, Target, TrainedHead
from outrider.speculation import Proposer
from outrider.speculation.draft_model import DraftModelProposer
from outrider.speculation.mtp import MtpProposer
from outrider.speculation.ngram import NgramProposer
from outrider.speculation.speculator import Speculator


@dataclass(frozen=True)
class Loaded:
    checkpoint: Checkpoint
    prompts: Prompts
    plan: MemoryPlan
    backend: Backend
    engine: Engine


def plan_memory(model: str | os.PathLike[str], options: EngineOptions) -> MemoryPlan:
    """What `load` would reserve, from the configs alone."""
    circuit, _ = _target_circuit(open_checkpoint(model), options)
    draft_model = options.draft_model if options.uses_draft_model else None
    draft_circuit = _circuit_of(open_checkpoint(draft_model)) if draft_model else None
    return fit_memory(circuit, options, choose_drafters(os.fspath(model), circuit, draft_circuit, options))


def load(
    model: str | os.PathLike[str],
    options: EngineOptions,
    isa: str,
    threads: int,
    progress: Progress,
    prompts: Prompts | None,
) -> Loaded:
    check_cache_dir(options)
    torch_backend = open_torch(options) if options.backend == "torch" else None
    with ExitStack() as files:
        with progress.bar("Downloading", in_bytes=True) as on_download:
            checkpoint = open_checkpoint(model, on_download=on_download)
            circuit, head = _target_circuit(checkpoint, options)
            prompts = prompts or Prompts(checkpoint, circuit.vocab_size)
            draft, draft_circuit = None, None
            if options.uses_draft_model and options.draft_model:
                draft = open_checkpoint(options.draft_model, on_download=on_download)
                draft_circuit = _circuit_of(draft)
                check_vocabulary(draft, draft_circuit.vocab_size, prompts.tokenizer, circuit.vocab_size)
            plan = fit_memory(circuit, options, choose_drafters(checkpoint.name, circuit, draft_circuit, options))
            stores = [files.enter_context(checkpoint.open_tensors(circuit.aliases))]
            if head:
                head.check_target(Target.of(checkpoint.name, circuit, stores[0]))
                stores[0] = StoreWithHead(stores[0], files.enter_context(head.open_tensors(circuit)))
            if draft and draft_circuit:
                stores.append(files.enter_context(draft.open_tensors(draft_circuit.aliases)))
        if plan.drafters.head_vocab and not has_head_tensors(circuit, stores[0]):
            circuit = replace(circuit, draft=None)
            plan = fit_memory(circuit, options, choose_drafters(checkpoint.name, circuit, draft_circuit, options))
        device = open_device(isa, 1 if torch_backend else threads)  # the sampler is native on every backend
        backend: Backend = torch_backend or NativeBackend(device)
        with progress.bar("Loading", in_bytes=True) as update:
            runners = _read_weights(backend, plan, stores, update)
    return Loaded(checkpoint, prompts, plan, backend, _assemble(device, plan, runners, prompts))


def _target_circuit(checkpoint: Checkpoint, options: EngineOptions) -> tuple[Circuit, TrainedHead | None]:
    circuit = _circuit_of(checkpoint)
    if not options.draft_head or not options.draft_depth:
        return circuit, None
    head = TrainedHead.read(options.draft_head)
    return head.attach(checkpoint.name, circuit), head


def _circuit_of(checkpoint: Checkpoint) -> Circuit:
    return with_stored_types(build_circuit(checkpoint), checkpoint)


def _read_weights(backend: Backend, plan: MemoryPlan, stores: list[TensorStore], update: Update) -> list[Runner]:
    plans = [plan.target, *filter(None, [plan.draft_model])]
    on_loaded = _counter(update, sum(runner.layout.weights_bytes for runner in plans))
    return [Runner(backend, runner, store, on_loaded) for runner, store in zip(plans, stores, strict=True)]


def _assemble(device: Device, plan: MemoryPlan, runners: list[Runner], prompts: Prompts) -> Engine:
    tokenizer, vocab_size = prompts.tokenizer, plan.circuit.vocab_size
    num_tokens = min(tokenizer.size, vocab_size) if tokenizer else vocab_size
    sampling = Sampling(device, vocab_size, num_tokens)
    proposers: list[Proposer] = []
    if plan.drafters.ngram:
        proposers.append(NgramProposer(plan.capacity))
    if plan.drafters.head_vocab:
        added_tokens = tokenizer.added_token_ids if tokenizer else []
        proposers.append(MtpProposer(runners[0], num_tokens, added_tokens, sampling.scratch))
    if plan.drafters.model:
        proposers.append(DraftModelProposer(runners[1], sampling.scratch))
    if plan.drafters.custom is not None:
        proposers.append(plan.drafters.custom)
    speculator = Speculator(proposers, vocab_size, plan.options.draft_tokens)
    return Engine(runners[0], sampling, speculator, open_cache(plan.options, runners))


def _counter(update: Update, total: int) -> Callable[[int], None]:
    done = 0

    def add(amount: int) -> None:
        nonlocal done
        done += amount
        update(done, total)

    return add
