"""The checks of a kernel set and of a GPU. Each raises if it fails, and its name is a group, a slash and a case."""

import json
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from outrider.backends import Arithmetic, Floats
from outrider.doctor.configs import KERNEL_FAMILIES
from outrider.doctor.kernel_cases import FORMATS, KERNEL_CASES, Hashes, attend_within_items, random_products
from outrider.doctor.model_cases import LONG, MODEL_CASES, OPTIONS, SHORT, storage_options
from outrider.doctor.promise import WAYS, Mismatch, Trial
from outrider.doctor.random_checkpoint import write_random_model
from outrider.doctor.random_data import StableGenerator, token_ids
from outrider.llm import LLM

Checks = dict[str, Callable[[], None]]

RECORD = Path(__file__).with_name("universal.json")
# The most that a row of native results may differ from the universal one, over its length.
_FLOAT_ROUNDING = 1e-3
_INTEGER_ROUNDING = 0.03  # each arithmetic may round the inputs in its own way, by about 1%
_TRIALS = (("qwen35_moe", SHORT, "q8,f16,f32"), ("kimi_k3", SHORT, "bf16,f32,bf16"), ("gpt_oss", LONG, "q4,q8,f32"))
_ON_A_GPU = ("qwen35_moe", "kimi_linear", "gemma4", "llama,q4,q8,bf16", "gguf-integers")  # each has much to compile


def cpu_checks(folder: Path) -> Checks:
    """For the kernel set in use. Native bits depend on the C library, so no hash could be shipped for those."""
    checks = _hashed(KERNEL_CASES | _model_cases(folder, MODEL_CASES))
    for kind in FORMATS:
        bound = _FLOAT_ROUNDING if kind in ("F32", "F16", "BF16") else _INTEGER_ROUNDING
        checks[f"native/{kind}"] = partial(_is_near_universal, partial(random_products, kind), bound)
    checks["native/item-attention"] = partial(_is_near_universal, attend_within_items, _FLOAT_ROUNDING)
    for family in KERNEL_FAMILIES:
        checks[f"native/{family}"] = partial(_is_near_universal, partial(_logits, folder, family), _FLOAT_ROUNDING)
    return checks | _promise(folder, _TRIALS, arithmetic="native")


def gpu_checks(folder: Path, device: str) -> Checks:
    """With a budget that is given, a card that is nearly full cannot pass by leaving the work to the CPU."""
    options = {"backend": "cuda", "device": device, "gpu_memory": "1GiB"}
    return _hashed(_model_cases(folder, _ON_A_GPU, **options)) | _promise(folder, _TRIALS[:1], **options)


def _model_cases(folder: Path, names: Iterable[str], **options: Any) -> dict[str, Callable[[], Hashes]]:
    return {name: partial(MODEL_CASES[name], _new_folder(folder), **options) for name in names}


def _hashed(cases: Mapping[str, Callable[[], Hashes]]) -> Checks:
    stored = json.loads(RECORD.read_bytes())

    def check(name: str) -> None:
        found = cases[name]()
        if wrong := [
            f"{part} {own}, not {stored[name][part]}" for part, own in found.items() if own != stored[name][part]
        ]:
            raise Mismatch("; ".join(wrong))

    return {f"universal/{name}": partial(check, name) for name in cases}


def _is_near_universal(compute: Callable[[Arithmetic], Floats], bound: float) -> None:
    native, universal = compute("native"), compute("universal")
    error = (np.linalg.norm(native - universal, axis=1) / np.linalg.norm(universal, axis=1)).max()
    if not error <= bound:
        raise Mismatch(f"a row is {error:.2%} off the universal one, where rounding explains {bound:.2%}")


def _logits(folder: Path, family: str, arithmetic: Arithmetic) -> Floats:
    model = write_random_model(_new_folder(folder), family, StableGenerator())
    options: dict[str, Any] = OPTIONS | storage_options("f32,f32,f32") | {"arithmetic": arithmetic}
    with LLM(model, **options, max_context=SHORT, speculate="off") as llm:
        return llm.logits(token_ids(SHORT))


def _promise(folder: Path, models: Sequence[tuple[str, int, str]], **options: Any) -> Checks:
    trials = [
        Trial(_new_folder(folder), name, length, storage_options(each) | options) for name, length, each in models
    ]

    def check(way: Callable[[Trial], None]) -> None:
        for trial in trials:
            way(trial)

    return {f"promise/{way.__name__}": partial(check, way) for way in WAYS}


def _new_folder(parent: Path) -> Path:
    return Path(tempfile.mkdtemp(dir=parent))
