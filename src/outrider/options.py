"""The engine's options. One definition serves Python and the command line."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, get_args

from outrider import host
from outrider.backends import Arithmetic
from outrider.backends.registry import BACKENDS
from outrider.checks import Options, checked, flag, number, one_of, option, path, refuse, text, where, whole_number
from outrider.circuit.states import MOST_DRAFT_TOKENS
from outrider.errors import OptionError
from outrider.sizes import parse_size
from outrider.speculation import Proposer
from outrider.speculation.drafters import MODES, check_drafter_options

_MOST_TOKENS = 1 << 30
_DEFAULT_DEPTH = 16
_WEIGHTS = tuple(dict.fromkeys(name for backend in BACKENDS.values() for name in backend.weights))

weight_format = one_of("auto", *_WEIGHTS)
_drafter = checked(
    f"one of {', '.join(MODES)} (or in Python, a Proposer)",
    where(lambda value: isinstance(value, Proposer) or (isinstance(value, str) and value in MODES)),
)


def memory_size(name: str, value: Any) -> int:
    """The check of a size in bytes, which may be a share of the machine's memory."""
    return parse_size(name, value, host.total_memory_bytes())


def _size_or_zero(name: str, value: Any) -> int:
    return 0 if value in (0, "0") else memory_size(name, value)


def _vision(name: str, value: Any) -> Any:
    return ("on" if value else "off") if isinstance(value, bool) else path(name, value)


def _is_share(value: Any) -> bool:
    return isinstance(value, str) and "%" in value


def _gpu_size(name: str, value: Any) -> int | str:
    """A share stays text, as the GPU is not yet open."""
    size_bytes = parse_size(name, value, 1 << 40)
    return str(value) if _is_share(value) else size_bytes


def disk_size(name: str, value: Any) -> int:
    """The check of a size in bytes, which may not be a share."""
    if _is_share(value):
        raise refuse(name, "a size such as 20GiB, or a count of bytes", value)
    return parse_size(name, value, 0)


def _either(names: Iterable[str]) -> str:
    """The names as "a, b or c"."""
    return " or ".join(", ".join(names).rsplit(", ", 1))


@dataclass(frozen=True, kw_only=True)
class EngineOptions(Options, kind="engine option"):
    """The options of a loaded model: the keywords of `LLM`, and the flags of the same names.

    A count that is None is chosen to fit the memory budget. One that is given is met, or refused.
    """

    weights: str = option("auto", weight_format, f"auto (a quantised file as stored, else q8), {_either(_WEIGHTS)}.")
    kv_cache_dtype: str = option("f16", one_of("f32", "f16", "q8"), "The format of K and V: f32, f16 or q8.")
    ssm_h_storage: str = option("f32", one_of("f32", "bf16"), "The format of recurrent state: f32 or bf16.")
    arithmetic: Arithmetic | None = option(
        None,
        one_of(*get_args(Arithmetic)),
        "native, or universal: the same bits on every machine. By default native, on one machine's CPU.",
    )
    backend: str = option("native", one_of(*BACKENDS), f"What runs the model: {_either(BACKENDS)}.")
    device: str = option(
        "cpu", text, "cpu; with the cuda backend cuda (its default), cuda:N or emulated; or any of torch's."
    )
    threads: int | None = option(None, whole_number(1, 1024), "By default, the physical cores that are not slow.")
    memory: int | None = option(
        None, memory_size, "The budget for everything: 8GiB, 50% or bytes. By default, what is available less a margin."
    )
    gpu_memory: int | str | None = option(
        None, _gpu_size, "The GPU's budget. What does not fit runs on the CPU. By default, what is free less a margin."
    )
    kv_tokens: int | None = option(
        None, whole_number(2, _MOST_TOKENS), "The KV pool's size. By default, max_seqs full contexts, cut to fit."
    )
    max_context: int | None = option(
        None, whole_number(2, _MOST_TOKENS), "Prompt and output together. By default, the model's, cut to fit."
    )
    max_seqs: int | None = option(None, whole_number(1, 4096), "Requests that run at once. By default 8, cut to fit.")
    prefill_chunk: int | None = option(
        None, whole_number(1, 1 << 20), "Prompt tokens per step. By default 512, cut to fit."
    )
    revision: str | None = option(
        None, text, "A branch, tag or commit of the model's repo. A branch is looked up at each start: main refreshes."
    )
    chat_template: str | os.PathLike[str] | None = option(None, path, "A Jinja file, in place of the model's template.")
    lora: str | os.PathLike[str] | None = option(None, path, "A PEFT adapter's folder or repo id, merged at load.")
    vision: str | os.PathLike[str] | None = option(
        None, _vision, "on, off or an mmproj file. By default on, if the model has a vision tower and there is room."
    )
    max_image_tokens: int | None = option(
        None, whole_number(1, 1 << 16), "A larger image is scaled down to this. By default, the model's, cut to fit."
    )
    speculate: str | Proposer = option("auto", _drafter, f"Who drafts tokens: {_either(MODES)}.")
    draft_tokens: int | None = option(
        None, whole_number(0, MOST_DRAFT_TOKENS), "A fixed depth for drafts. By default it adapts, down to 0."
    )
    max_draft_tokens: int | None = option(None, whole_number(0, MOST_DRAFT_TOKENS), "The deepest draft. By default 16.")
    draft_model: str | os.PathLike[str] | None = option(
        None, path, "A smaller model with the same vocabulary, to draft with."
    )
    draft_head: str | os.PathLike[str] | None = option(
        None, path, "A published drafter, or a folder from `outrider train-head`, in place of the model's own MTP head."
    )
    draft_vocab: int | None = option(
        None, whole_number(1), "How many tokens the MTP head scores. By default 32,768, or a trained head's own count."
    )
    draft_memory: int | None = option(
        None,
        _size_or_zero,
        "What the memory drafter may keep of earlier requests; 0 is off. By default 128MiB, cut to fit.",
    )
    prefix_cache: bool = option(True, flag, "Reuse the state of earlier prompts.")
    cache_memory: int | None = option(
        None, memory_size, "The prefix cache's size. By default, the smaller of 4 GiB and a quarter of the budget."
    )
    cache_alpha: float = option(
        1.0, number(0, 1e6), "In eviction, the weight of compute saved per byte against recency. 0 is LRU."
    )
    cache_dir: str | os.PathLike[str] | None = option(None, path, "A folder in which the prefix cache also lives.")
    cache_disk_limit: int | None = option(None, disk_size, "The most that the folder holds. By default 20GiB.")

    def __post_init__(self) -> None:
        shares = [name for name in ("memory", "cache_memory") if _is_share(getattr(self, name))]
        super().__post_init__()
        backend = BACKENDS[self.backend]
        if backend.is_cpu_only and self.device != "cpu":
            others = (name for name, other in BACKENDS.items() if not other.is_cpu_only)
            raise refuse("device", f"cpu, unless backend is {_either(others)}", self.device)
        if backend.gpu:
            if self.device == "cpu":
                object.__setattr__(self, "device", backend.gpu.device_names[0])
            if not re.fullmatch(backend.gpu.devices, self.device):
                raise refuse(
                    "device", f"{_either(backend.gpu.device_names)} with the {self.backend} backend", self.device
                )
            shares = [name for name in shares if name != "memory"]
        elif self.gpu_memory:
            others = (f"backend={name}" for name, other in BACKENDS.items() if other.gpu)
            raise OptionError(
                f"gpu_memory is given, but the {self.backend} backend does not use it. Add {_either(others)}."
            )
        if self.weights not in (taken := ("auto", *backend.weights)):
            raise refuse("weights", f"{_either(taken)} with the {self.backend} backend", self.weights)
        if self.chosen_arithmetic not in backend.arithmetics:
            wanted = f"{_either(backend.arithmetics)} with the {self.backend} backend"
            raise refuse("arithmetic", wanted, self.arithmetic)
        if shares and not self.is_on_cpu:
            raise OptionError(f"{shares[0]} must be a size such as 8GiB on {self.device!r}: a share is of the host's.")
        if self.prefix_cache and self.cache_disk_limit and not self.cache_dir:
            raise OptionError("cache_disk_limit is given, but there is no cache_dir for it to limit.")
        check_drafter_options(self)
        if self.max_draft_tokens is not None and (self.draft_tokens or 0) > self.max_draft_tokens:
            raise OptionError(f"draft_tokens is {self.draft_tokens}, above max_draft_tokens, {self.max_draft_tokens}.")

    @property
    def is_on_cpu(self) -> bool:
        return self.device.partition(":")[0] == "cpu"

    @property
    def budgets_host(self) -> bool:
        """Whether `memory` is the host's."""
        return self.is_on_cpu or bool(BACKENDS[self.backend].gpu)

    @property
    def chosen_arithmetic(self) -> Arithmetic:
        return self.arithmetic or BACKENDS[self.backend].arithmetics[0]

    def for_unlike_machines(self) -> "EngineOptions":
        """These options with universal arithmetic, unless another was asked for or the backend has no such."""
        takes_universal = self.arithmetic is None and "universal" in BACKENDS[self.backend].arithmetics
        return replace(self, arithmetic="universal") if takes_universal else self

    @property
    def precision(self) -> str:
        """The weights' format, as far as it is known without a look at the file."""
        if self.weights != "auto":
            return self.weights
        on_cpu, elsewhere = BACKENDS[self.backend].auto_weights
        return on_cpu if self.is_on_cpu else elsewhere

    @property
    def draft_depth(self) -> int:
        """The most drafts that a sequence has in a step."""
        depths = self.draft_tokens, self.max_draft_tokens, _DEFAULT_DEPTH
        return 0 if self.speculate == "off" else next(depth for depth in depths if depth is not None)

    @property
    def disk_limit_bytes(self) -> int:
        return self.cache_disk_limit or 20 << 30
