"""From an encoder's files to its runner."""

from dataclasses import dataclass
from functools import partial

from outrider.backends import Backend, EncoderWorkload, Layout
from outrider.backends.formats import choose_formats
from outrider.backends.registry import plan_encoder
from outrider.checkpoints import Checkpoint, TensorStore
from outrider.checkpoints.checkpoint import OnDownload
from outrider.checkpoints.safetensors_store import SafetensorsStore
from outrider.checkpoints.shards import shard_names
from outrider.errors import CheckpointError, OptionError
from outrider.host import usable_cores
from outrider.loading.fit import memory_budget
from outrider.loading.load import counter, open_backend
from outrider.loading.progress import Progress
from outrider.loading.stored import stored_forms, warn_of_widening
from outrider.models.pooling import PoolingCircuit, build_pooling_circuit, need_file
from outrider.options import EngineOptions
from outrider.runner.pooling import PoolingRunner
from outrider.sizes import format_size
from outrider.state.plan import PlanItem
from outrider.text import Tokenizer

# A step has enough rows to keep every thread busy, and few enough for its values to stay in the processor's cache.
_ROWS_PER_THREAD, _LEAST_STEP_ROWS, _MOST_STEP_ROWS = 256, 512, 4096
_LEAST_CONTEXT = 8  # leaves room for text between any model's special tokens
_ROOMY_CONTEXT = 512  # the default context is cut to fit the memory, but not below this


@dataclass(frozen=True)
class PoolingPlan:
    """All the memory that a pooling model takes."""

    circuit: PoolingCircuit
    max_context: int
    step_rows: int  # a longer item has a step of its own
    workload: EncoderWorkload
    layout: Layout

    @property
    def items(self) -> list[PlanItem]:
        rows = max(self.max_context, self.step_rows)
        return [
            PlanItem("weights", self.layout.weights_bytes, self.layout.weights_format),
            PlanItem("scratch", self.layout.scratch_bytes, f"a step of {rows:,} tokens"),
        ]

    @property
    def total_bytes(self) -> int:
        return self.layout.weights_bytes + self.layout.scratch_bytes


@dataclass(frozen=True)
class LoadedPooling:
    """A pooling model that is ready for its first text."""

    plan: PoolingPlan
    backend: Backend
    tokenizer: Tokenizer
    runner: PoolingRunner


def plan_pooling(checkpoint: Checkpoint, options: EngineOptions) -> PoolingPlan:
    """What `load_pooling` would reserve, from the configs alone."""
    if options.lora is not None:
        raise OptionError(f"lora is for models that write text, but {checkpoint.name} is an encoder.")
    circuit = build_pooling_circuit(checkpoint)
    longest, budget = circuit.longest_context, memory_budget(options)
    context = options.max_context or min(circuit.recipe.max_context or longest, longest)
    if not _LEAST_CONTEXT <= context <= longest:
        raise OptionError(f"max_context is {context}, but this model takes from {_LEAST_CONTEXT} to {longest} tokens.")
    rows = min(max(_ROWS_PER_THREAD * (options.threads or usable_cores()), _LEAST_STEP_ROWS), _MOST_STEP_ROWS)
    sized = partial(_plan, checkpoint, circuit, options)
    plan = sized(context, options.prefill_chunk or rows)
    if plan.total_bytes > budget and not options.prefill_chunk:
        plan = sized(context, min(context, _LEAST_STEP_ROWS))
    while plan.total_bytes > budget and not options.max_context and plan.max_context >= 2 * _ROOMY_CONTEXT:
        plan = sized(plan.max_context // 2, plan.step_rows)
    if plan.total_bytes > budget:
        raise OptionError(
            f"{checkpoint.name} needs {format_size(plan.total_bytes, round_up=True)} with "
            f"{plan.layout.weights_format} weights and a context of {plan.max_context:,}, but the memory budget is "
            f"{format_size(budget)}."
        )
    return plan


def load_pooling(checkpoint: Checkpoint, options: EngineOptions, progress: Progress) -> LoadedPooling:
    """Downloads and reads the weights."""
    backend, plan = open_backend(options), plan_pooling(checkpoint, options)
    if not checkpoint.has_tokenizer:
        raise CheckpointError(f"{checkpoint.name} has no tokenizer.json, which a model needs to embed or rerank.")
    tokenizer = Tokenizer.load(checkpoint)
    if tokenizer.size > plan.circuit.vocab_size:
        raise CheckpointError(
            f"The tokenizer of {checkpoint.name} has {tokenizer.size:,} tokens, but its vocab_size is "
            f"{plan.circuit.vocab_size:,}."
        )
    with progress.bar("Downloading", in_bytes=True) as on_download:
        store = _open_tensors(checkpoint, plan.circuit, on_download)
    warn_of_widening(checkpoint)
    with store, progress.bar("Loading", in_bytes=True) as update:
        encoder = backend.load_encoder(plan.workload, store, counter(update, plan.layout.weights_bytes))
    return LoadedPooling(plan, backend, tokenizer, PoolingRunner(plan.circuit, encoder))


def _open_tensors(checkpoint: Checkpoint, circuit: PoolingCircuit, on_download: OnDownload) -> TensorStore:
    store = checkpoint.open_tensors(circuit.aliases, on_download)
    if not (dense := circuit.recipe.dense):
        return store
    store.close()
    need_file(checkpoint, dense.filename, "has the weights of its Dense module")
    return SafetensorsStore(checkpoint.folder, circuit.aliases, files=[*shard_names(checkpoint.folder), dense.filename])


def _plan(
    checkpoint: Checkpoint, circuit: PoolingCircuit, options: EngineOptions, context: int, step_rows: int
) -> PoolingPlan:
    graphs = {name: (graph, max(context, step_rows)) for name, graph in circuit.graphs.items()}
    workload = EncoderWorkload(
        graphs, *choose_formats(options.precision, stored_forms(circuit.graphs.values(), checkpoint))
    )
    return PoolingPlan(circuit, context, step_rows, workload, plan_encoder(workload, options.backend))
