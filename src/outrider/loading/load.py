"""From a model's name to an engine. Whatever can be refused is refused before a weight is read."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from outrider.backends import Backend
from outrider.backends.native import Device, NativeBackend, open_device
from outrider.checkpoints import TensorStore
from outrider.circuit import DRAFT, Circuit
from outrider.engine import Engine, Sampling
from outrider.loading.cache_setup import check_cache_dir, open_cache
from outrider.loading.drafters import check_vocabulary, choose_drafters, has_head_tensors
from outrider.loading.fit import fit_memory
from outrider.loading.memory_plan import MemoryPlan
from outrider.loading.model_files import ModelFiles
from outrider.loading.progress import Progress, Update
from outrider.loading.torch_device import open_torch
from outrider.loading.trained_head import StoreWithHead, Target, TrainedHead
from outrider.options import EngineOptions
from outrider.runner import Runner
from outrider.speculation import Proposer
from outrider.speculation.draft_model import DraftModelProposer
from outrider.speculation.mtp import MtpProposer
from outrider.speculation.ngram import NgramProposer
from outrider.speculation.speculator import Speculator


@dataclass(frozen=True)
class Loaded:
    plan: MemoryPlan
    backend: Backend
    engine: Engine


def plan_memory(files: ModelFiles, options: EngineOptions) -> MemoryPlan:
    """What `load` would reserve, from the configs alone."""
    circuit, _ = _target_circuit(files, options)
    draft_model = options.draft_model if options.uses_draft_model else None
    draft_circuit = files.draft_model(draft_model).circuit if draft_model else None
    return fit_memory(circuit, options, choose_drafters(files.name, circuit, draft_circuit, options))


def load(files: ModelFiles, options: EngineOptions, isa: str, threads: int, progress: Progress) -> Loaded:
    check_cache_dir(options)
    torch_backend = open_torch(options) if options.backend == "torch" else None
    with ExitStack() as opened:
        with progress.bar("Downloading", in_bytes=True) as on_download:
            checkpoint = files.checkpoint
            circuit, head = _target_circuit(files, options)
            draft, draft_circuit = None, None
            if options.uses_draft_model and options.draft_model:
                draft = files.draft_model(options.draft_model).checkpoint
                draft_circuit = files.draft_model(options.draft_model).circuit
                check_vocabulary(draft, draft_circuit.vocab_size, files.tokenizer, circuit.vocab_size)
            plan = fit_memory(circuit, options, choose_drafters(checkpoint.name, circuit, draft_circuit, options))
            stores = [opened.enter_context(checkpoint.open_tensors(circuit.aliases, on_download))]
            if head:
                head.check_target(Target.of(checkpoint.name, circuit, stores[0]))
                stores[0] = StoreWithHead(stores[0], opened.enter_context(head.open_tensors(circuit)))
            if draft and draft_circuit:
                stores.append(opened.enter_context(draft.open_tensors(draft_circuit.aliases, on_download)))
        if plan.drafters.head_vocab and not has_head_tensors(circuit, stores[0]):
            circuit = circuit.without(DRAFT)
            plan = fit_memory(circuit, options, choose_drafters(checkpoint.name, circuit, draft_circuit, options))
        device = open_device(isa, 1 if torch_backend else threads)  # the sampler is native on every backend
        backend: Backend = torch_backend or NativeBackend(device)
        with progress.bar("Loading", in_bytes=True) as update:
            runners = _read_weights(backend, plan, stores, update)
    return Loaded(plan, backend, _assemble(device, plan, runners, files))


def _target_circuit(files: ModelFiles, options: EngineOptions) -> tuple[Circuit, TrainedHead | None]:
    circuit = files.circuit
    if not options.draft_head or not options.draft_depth:
        return circuit, None
    head = TrainedHead.read(options.draft_head)
    return head.attach(files.name, circuit), head


def _read_weights(backend: Backend, plan: MemoryPlan, stores: list[TensorStore], update: Update) -> list[Runner]:
    plans = [plan.target, *filter(None, [plan.draft_model])]
    on_loaded = _counter(update, sum(runner.layout.weights_bytes for runner in plans))
    return [Runner(backend, runner, store, on_loaded) for runner, store in zip(plans, stores, strict=True)]


def _assemble(device: Device, plan: MemoryPlan, runners: list[Runner], files: ModelFiles) -> Engine:
    tokenizer, vocab_size = files.tokenizer, plan.circuit.vocab_size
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
