"""`outrider plan`."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from outrider.backends import BLOCK_TOKENS
from outrider.backends.registry import BACKENDS
from outrider.checkpoints import Checkpoint
from outrider.cli import output
from outrider.cli.flags import Model
from outrider.cli.wording import explain
from outrider.errors import OptionError
from outrider.loading import MemoryPlan, ModelFiles, memory_warnings, plan_memory
from outrider.loading.fit import memory_budget
from outrider.loading.pooling import plan_pooling
from outrider.models import open_checkpoint
from outrider.models.pooling import is_encoder
from outrider.options import EngineOptions
from outrider.sizes import format_size
from outrider.state.plan import PlanItem

_NO_LIMIT_BYTES = 1 << 62


def plan(
    model: Model,
    *,
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan as one JSON object.")] = False,
    options: EngineOptions,
) -> None:
    """Show the memory that a model would reserve. Only its config is needed: no weights are read or downloaded."""
    checkpoint = open_checkpoint(model, options.revision)
    if is_encoder(checkpoint):
        _plan_encoder(model, checkpoint, options, as_json)
        return
    files = ModelFiles(checkpoint, options.chat_template, options.revision)
    _check_gpu(options)
    try:
        memory = plan_memory(files, options)
    except OptionError as error:
        if options.memory:
            raise
        # If this succeeds, the model was only too large for this machine, and its plan is still worth seeing.
        memory = plan_memory(files, dataclasses.replace(options, memory=_NO_LIMIT_BYTES))
        output.note(f"{explain(error, [model])} This plan has no budget.")
    else:
        for warning in memory_warnings(memory):
            output.note(warning)
        if memory.lacks_tower_room:
            output.note(f"The model would see no images: {memory.vision}.")
    if as_json:
        output.write_json(
            {
                "model": model,
                "family": memory.circuit.family,
                "parameters": memory.circuit.num_parameters,
                "mtp_parameters": memory.circuit.num_draft_parameters,
                "total_bytes": memory.total_bytes,
                "budget_bytes": _budget_bytes(memory),
                "mapped_bytes": memory.mapped_bytes,
                "disk_bytes": _disk_bytes(memory),
                "capacity": {
                    "max_context": memory.capacity.max_context,
                    "max_seqs": memory.capacity.max_seqs,
                    "kv_tokens": _kv_tokens(memory),
                    "prefill_chunk": memory.capacity.prefill_chunk,
                },
                "items": _as_json(memory.items),
            }
            | _gpu_as_json(memory)
        )
    else:
        _write_plan(model, memory)


def _plan_encoder(model: str, checkpoint: Checkpoint, options: EngineOptions, as_json: bool) -> None:
    budget: int | None = memory_budget(options)
    try:
        memory = plan_pooling(checkpoint, options)
    except OptionError as error:
        if options.memory:
            raise
        memory, budget = plan_pooling(checkpoint, dataclasses.replace(options, memory=_NO_LIMIT_BYTES)), None
        output.note(f"{explain(error, [model])} This plan has no budget.")
    circuit = memory.circuit
    if as_json:
        capacity = {"max_context": memory.max_context, "prefill_chunk": memory.step_rows}
        about = {"model": model, "family": circuit.family, "parameters": circuit.num_parameters}
        sizes = {"total_bytes": memory.total_bytes, "budget_bytes": budget}
        output.write_json(about | sizes | {"capacity": capacity, "items": _as_json(memory.items)})
        return
    output.write(f"{model}: {circuit.family}, {circuit.num_parameters:,} parameters\n\n")
    rows = [*_item_rows(memory.items), *_budget_rows(budget, options)]
    output.write_table(("item", "size", "share", ""), rows, numeric=(1, 2))
    output.write("\n")
    settings = [
        ("--max-context", f"{memory.max_context:,}", f"tokens in a text, of the model's {circuit.longest_context:,}"),
        ("--prefill-chunk", f"{memory.step_rows:,}", "tokens per step"),
    ]
    output.write_table(("capacity", "", ""), settings, numeric=(1,))


def _check_gpu(options: EngineOptions) -> None:
    if (gpu := BACKENDS[options.backend].gpu) and not isinstance(options.gpu_memory, int):
        try:
            gpu.memory(options.device)
        except OptionError as error:
            raise OptionError(f"{error} With a size such as gpu_memory=12GiB, a plan needs no GPU.") from None


def _write_plan(model: str, memory: MemoryPlan) -> None:
    capacity, circuit = memory.capacity, memory.circuit
    kind = "drafter" if circuit.draft_source else "MTP head"
    head = f", and {circuit.num_draft_parameters:,} in its {kind}" if circuit.draft else ""
    output.write(f"{model}: {circuit.family}, {circuit.num_parameters:,} parameters{head}\n\n")
    if memory.gpu:
        source = "--gpu-memory" if memory.options.gpu_memory else "what is free, less a margin"
        rows = [*_item_rows(memory.gpu_items), ("budget", format_size(memory.gpu.size_bytes), "", source)]
        output.write_table(("on the GPU", "size", "share", ""), rows, numeric=(1, 2))
        output.write(f"\nThe CPU runs {', '.join(memory.cpu_work)}.\n\n" if memory.cpu_work else "\n")
    rows = [*_item_rows(memory.items), *_budget_rows(_budget_bytes(memory), memory.options)]
    if disk := memory.disk:
        rows.append(("disk", format_size(_disk_bytes(memory)), "", f"the packed weights, in {disk[0].folder}"))
    output.write_table(("on the host" if memory.gpu else "item", "size", "share", ""), rows, numeric=(1, 2))
    output.write("\n")
    settings = [
        ("--max-context", f"{capacity.max_context:,}", f"tokens, of the model's {circuit.longest_context:,}"),
        ("--max-seqs", f"{capacity.max_seqs:,}", "requests at once"),
        ("--kv-tokens", f"{_kv_tokens(memory):,}", "tokens of KV, shared by all requests"),
        ("--prefill-chunk", f"{capacity.prefill_chunk:,}", "prompt tokens per step"),
    ]
    output.write_table(("capacity", "", ""), settings, numeric=(1,))


def _item_rows(items: Sequence[PlanItem]) -> list[tuple[str, str, str, str]]:
    total = sum(item.bytes for item in items)
    rows = [(item.name, format_size(item.bytes), f"{item.bytes / total:.1%}", item.detail) for item in items]
    return [*rows, ("total", format_size(total), "", "")]


def _budget_rows(budget: int | None, options: EngineOptions) -> list[tuple[str, str, str, str]]:
    source = "--memory" if options.memory else "what is available, less a margin"
    return [] if budget is None else [("budget", format_size(budget), "", source)]


def _as_json(items: Sequence[PlanItem]) -> list[dict[str, Any]]:
    return [{"name": item.name, "bytes": item.bytes, "detail": item.detail} for item in items]


def _gpu_as_json(memory: MemoryPlan) -> dict[str, Any]:
    if not memory.gpu:
        return {}
    sizes = {"total_bytes": memory.gpu_bytes, "budget_bytes": memory.gpu.size_bytes}
    return {"gpu": sizes | {"on_cpu": list(memory.cpu_work), "items": _as_json(memory.gpu_items)}}


def _budget_bytes(memory: MemoryPlan) -> int | None:
    return None if memory.budget_bytes == _NO_LIMIT_BYTES else memory.budget_bytes


def _disk_bytes(memory: MemoryPlan) -> int:
    return sum(use.size_bytes for use in memory.disk)


def _kv_tokens(memory: MemoryPlan) -> int:
    return memory.capacity.kv_blocks * BLOCK_TOKENS
