"""Runs whole models under universal arithmetic, and hashes their logits, samples and state."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from outrider.doctor.configs import CONFIGS, KERNEL_FAMILIES
from outrider.doctor.kernel_cases import RULES, Hashes, digest_finite
from outrider.doctor.random_checkpoint import write_random_model
from outrider.doctor.random_data import StableGenerator, digest, token_ids
from outrider.doctor.random_gguf import CODED, write_hybrid
from outrider.llm import LLM
from outrider.sampling import SamplingParams

OPTIONS: dict[str, Any] = {
    "arithmetic": "universal",
    "threads": 1,
    "memory": "1GiB",
    "cache_memory": "16MiB",
    "progress": False,
}
SHORT, LONG = 70, 270  # prompts' lengths: attention has a second span from 256


def storage_options(formats: str) -> dict[str, Any]:
    return dict(zip(("weights", "kv_cache_dtype", "ssm_h_storage"), formats.split(","), strict=True))


def sampling_params(max_tokens: int) -> list[SamplingParams]:
    common: dict[str, Any] = {"max_tokens": max_tokens, "ignore_eos": True, "logprobs": 2}
    return [SamplingParams(seed=seed, **common, **rule) for seed, rule in enumerate(RULES)]


def hash_model(path: Path, length: int, **options: Any) -> Hashes:
    prompt, params = token_ids(length), sampling_params(5)
    with LLM(path, **OPTIONS, max_context=length + 8, draft_tokens=2, **options) as llm:
        state, results = llm.export_prefix(prompt), llm.generate([prompt] * len(params), params)
        logits = llm.logits(prompt)
    return {
        "logits": digest_finite(logits),
        "samples": digest([(result.token_ids, result.logprobs, result.top_logprobs) for result in results]),
        "state": digest(state),  # with its fingerprints
    }


def _family(family: str, length: int, folder: Path, **options: Any) -> Hashes:
    return hash_model(write_random_model(folder, family, StableGenerator()), length, **options)


def _gguf(types: Mapping[str, str] | None, folder: Path, **options: Any) -> Hashes:
    return hash_model(write_hybrid(folder / "model.gguf", types=types, seed=StableGenerator()), 40, **options)


def _cases() -> Iterator[tuple[str, Callable[..., Hashes]]]:
    yield "gguf-integers", partial(_gguf, None)
    yield "gguf-coded", partial(_gguf, CODED)
    for family in CONFIGS:
        yield family, partial(_family, family, LONG if family in KERNEL_FAMILIES else SHORT)
    for formats in ("f32,f32,f32", "bf16,f16,bf16", "q4,q8,bf16"):
        for family in KERNEL_FAMILIES:
            yield f"{family},{formats}", partial(_family, family, SHORT, **storage_options(formats))


MODEL_CASES = dict(_cases())  # each takes an empty folder, and any more engine options
