"""`outrider plan`."""

import dataclasses
from typing import Annotated

import typer

from outrider.backends.native import BLOCK_TOKENS
from outrider.cli import output
from outrider.cli.flags import Model
from outrider.options import EngineOptions
from outrider.service import MemoryPlan, plan_memory
from outrider.sizes import format_size


def plan(
    model: Model,
    *,
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan as one JSON object.")] = False,
    options: EngineOptions,
) -> None:
    """Show the memory that a model would reserve. Only its config is needed: no weights are read or downloaded."""
    memory = plan_memory(model, options)
    if as_json:
        output.write_json(
            {
                "model": model,
                "total_bytes": memory.total_bytes,
                "budget_bytes": memory.budget_bytes,
                "capacity": dataclasses.asdict(memory.capacity) | {"kv_tokens": _kv_tokens(memory)},
                "items": [{"name": item.name, "bytes": item.bytes, "detail": item.detail} for item in memory.items],
            }
        )
    else:
        _write_plan(model, memory)


def _write_plan(model: str, memory: MemoryPlan) -> None:
    capacity, total = memory.capacity, memory.total_bytes
    output.write(f"{model}: {memory.circuit.family}\n\n")
    rows = [(item.name, format_size(item.bytes), f"{item.bytes / total:.1%}", item.detail) for item in memory.items]
    source = "--memory" if memory.options.memory else "what is available, less a margin"
    rows += [("total", format_size(total), "", ""), ("budget", format_size(memory.budget_bytes), "", source)]
    output.write_table(("item", "size", "share", ""), rows, numeric=(1, 2))
    output.write("\n")
    settings = [
        ("--max-context", f"{capacity.max_context:,}", f"tokens, of the model's {memory.circuit.max_context:,}"),
        ("--max-seqs", f"{capacity.max_seqs:,}", "requests at once"),
        ("--kv-tokens", f"{_kv_tokens(memory):,}", "tokens of KV, shared by all requests"),
        ("--prefill-chunk", f"{capacity.prefill_chunk:,}", "prompt tokens per step"),
    ]
    output.write_table(("capacity", "", ""), settings, numeric=(1,))


def _kv_tokens(memory: MemoryPlan) -> int:
    return memory.capacity.kv_blocks * BLOCK_TOKENS
