"""The engine's options. One definition serves Python and the command line."""

from dataclasses import dataclass
from typing import Any

from outrider import host
from outrider.checks import Options, flag, one_of, option, refuse, whole_number
from outrider.sizes import parse_size

_MOST_TOKENS = 1 << 30


def _memory(name: str, value: Any) -> int:
    return parse_size(name, value, host.total_memory_bytes())


def _only_off(name: str, value: Any) -> bool:
    if flag(name, value):
        raise refuse(name, "off, as this release has no prefix cache", value)
    return False


@dataclass(frozen=True, kw_only=True)
class EngineOptions(Options, kind="engine option"):
    """A count that is None is chosen to fit the memory budget. One that is given is met, or refused."""

    weights: str = option("auto", one_of("auto", "f32", "bf16", "q8", "q4"), "auto (q8), f32, bf16, q8 or q4.")
    kv_cache_dtype: str = option("f16", one_of("f32", "f16", "q8"), "The format of K and V: f32, f16 or q8.")
    ssm_h_storage: str = option("f32", one_of("f32", "bf16"), "The format of recurrent state: f32 or bf16.")
    backend: str = option("native", one_of("native"), "What runs the model: native.")
    device: str = option("cpu", one_of("cpu"), "Where it runs: cpu.")
    threads: int | None = option(None, whole_number(1, 1024), "By default, the usable physical cores.")
    memory: int | None = option(
        None, _memory, "The budget for everything: 8GiB, 50% or bytes. By default, what is available less a margin."
    )
    kv_tokens: int | None = option(
        None, whole_number(1, _MOST_TOKENS), "The KV pool's size. By default, max_seqs full contexts, cut to fit."
    )
    max_context: int | None = option(
        None, whole_number(2, _MOST_TOKENS), "Prompt and output together. By default, the model's, cut to fit."
    )
    max_seqs: int | None = option(None, whole_number(1, 4096), "Requests that run at once. By default 8, cut to fit.")
    prefill_chunk: int | None = option(
        None, whole_number(1, 1 << 20), "Prompt tokens per step. By default 512, cut to fit."
    )
    speculate: str = option("off", one_of("off"), "Who drafts tokens: off.")
    prefix_cache: bool = option(False, _only_off, "Reuse the state of earlier prompts. Only off is available.")
