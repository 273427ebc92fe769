"""Whole models on the GPU give the bits of the CPU's universal arithmetic, however they are split."""

import json
import re

import numpy as np
import pytest

from outrider import load_circuit
from outrider.backends import Split
from outrider.backends.cuda.placement import list_splits
from tests.support.on_gpu import ON_GPU, Knowing, assert_same_outputs, mixed_jobs, open_on_cpu, open_on_gpu, write_model
from tests.support.random_model import CONFIGS
from tests.support.stepping import Job, run_jobs
from tests.support.universal_cases import MODELS, RECORD
from tests.support.unrun_launches import TAKES_ALL

FAMILIES = ("llama", "qwen35", "qwen35_moe", "kimi_linear", "gemma4", "gpt_oss", "nemotron_h")
CASES = [(family, "q8,f16,f32") for family in FAMILIES]
if TAKES_ALL:  # each brings kernels of its own, which take a while to compile
    CASES += [(family, "q8,f16,f32") for family in CONFIGS if family not in FAMILIES]
    CASES += [(family, "q4,q8,bf16") for family in FAMILIES]


def two_splits(circuit):
    """Half of the experts, or with none, the first layer. Then all experts, and two layers."""
    experts = list_splits(circuit.forward)[-1].experts
    return Split(True, -(-experts // 2), 0 if experts else 1), Split(True, experts, 2)


@pytest.mark.parametrize(("family", "formats"), CASES)
def test_tokens_and_caches_are_the_cpus_at_three_splits(family, formats, tmp_path):
    model, jobs = write_model(tmp_path / "model", family), mixed_jobs()
    circuit, whole_prompt = load_circuit(model), [Job(jobs[0].prompt[::-1])]
    options = dict(zip(("weights", "kv_cache_dtype", "ssm_h_storage"), formats.split(","), strict=True))
    from_cpu, from_gpu = tmp_path / "cpu", tmp_path / "gpu"
    with open_on_cpu(model, **options, speculate="off", cache_dir=from_cpu) as service:
        expected, [logits] = run_jobs(service, jobs), run_jobs(service, whole_prompt)
    assert re.fullmatch(jobs[2].params.regex, expected[2].text)
    knowing = options | {"speculate": Knowing(jobs, expected), "draft_tokens": 3}
    some, most = two_splits(circuit)

    with open_on_gpu(model, **knowing, cache_dir=from_gpu) as service:
        stats = [result.stats for result in assert_same_outputs(service, jobs, expected)]
        assert np.array_equal(run_jobs(service, whole_prompt)[0], logits)
        assert family not in FAMILIES or not service.plan.cpu_work
    assert stats[0].drafted_tokens > stats[0].accepted_tokens > 0
    assert stats[0].cached_tokens == 0 < stats[-1].cached_tokens

    own_drafter = {"speculate": "mtp"} if circuit.draft else {"draft_model": model}
    with open_on_gpu(model, some, is_reversed=True, **options, **own_drafter, draft_tokens=3) as service:
        assert assert_same_outputs(service, jobs, expected)[0].stats.drafted_tokens

    with open_on_gpu(model, most, is_reversed=True, **knowing, cache_dir=from_cpu) as service:
        assert assert_same_outputs(service, jobs, expected)[0].stats.cached_tokens >= 32

    with open_on_cpu(model, **options, speculate="off", cache_dir=from_gpu) as service:
        assert assert_same_outputs(service, jobs, expected)[0].stats.cached_tokens >= 32


@pytest.mark.parametrize("name", MODELS if TAKES_ALL else ["gguf-integers"])
def test_the_gpu_gives_the_hashes_of_universal_arithmetic(name, tmp_path):
    assert MODELS[name](tmp_path, **ON_GPU) == json.loads(RECORD.read_text())[name]
