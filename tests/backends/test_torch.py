"""The torch backend against the native one. OUTRIDER_TEST_DEVICE runs these on another device."""

import os
import random
import sys

import numpy as np
import pytest

from outrider import LLM, OutriderError, SamplingParams
from outrider.backends import Chunk
from outrider.loading import ModelFiles, plan_memory
from outrider.options import EngineOptions
from tests.support import TINY
from tests.support.random_model import write_random_model
from tests.support.stepping import Job, open_service, poison, run_jobs

TORCH = {"backend": "torch", "device": os.environ.get("OUTRIDER_TEST_DEVICE", "cpu")}
EXACT = {"weights": "f32", "kv_cache_dtype": "f32", "max_context": 320, "memory": "512MiB"}


def noise(length, seed=0):
    return random.Random(seed).choices(range(200), k=length)


def assert_alike(results, expected):
    for ours, theirs in zip(results, expected, strict=True):
        assert ours.token_ids == theirs.token_ids
        np.testing.assert_allclose(ours.logprobs, theirs.logprobs, rtol=0, atol=1e-3)


def logits(model, **options):
    with open_service(model, **EXACT | options, prefill_chunk=100) as service:
        poison(service)
        return run_jobs(service, [Job(noise(300))])[0]


def test_logits_agree(random_model):
    np.testing.assert_allclose(logits(random_model, **TORCH), logits(random_model), rtol=0, atol=1e-3)


@pytest.mark.parametrize("family", ["qwen35", "kimi_linear"])
@pytest.mark.parametrize(
    "formats",
    [{"kv_cache_dtype": "f16"}, {"kv_cache_dtype": "q8"}, {"ssm_h_storage": "bf16"}, {"weights": "bf16"}],
    ids=str,
)
def test_a_smaller_format_costs_what_it_does_natively(random_models, family, formats):
    exact = logits(random_models[family])
    ours, native = (np.median(abs(logits(random_models[family], **formats, **b) - exact)) for b in (TORCH, {}))
    assert 0.5 < ours / native < 2  # with bf16 weights, torch also rounds the activations


def test_batches_speculation_preemption_and_the_cache(random_model, tmp_path):
    jobs = [
        Job([*noise(80), *noise(i, i)], SamplingParams(seed=i, max_tokens=20, ignore_eos=True, logprobs=0), i // 2)
        for i in range(4)
    ]
    with open_service(random_model, **EXACT, speculate="off", prefix_cache=False) as service:
        expected = run_jobs(service, jobs)
    options = EXACT | TORCH | {"max_context": 128, "kv_tokens": 128, "draft_tokens": 3, "cache_dir": tmp_path / "cache"}
    with open_service(random_model, **options, speculate="draft", draft_model=random_model) as service:
        poison(service)
        assert_alike(results := run_jobs(service, jobs), expected)
    assert any(result.stats.preemptions for result in results)
    assert all(result.stats.accepted_tokens for result in results)
    assert all(result.stats.cached_tokens > 50 for result in results[1:])
    with open_service(random_model, **options, speculate="off") as service:
        assert_alike(results := run_jobs(service, jobs[:1]), expected[:1])
    assert results[0].stats.cached_tokens == 79


@pytest.mark.parametrize("draft_vocab", [None, 300])
def test_the_head_drafts_and_is_rolled_back_as_natively(draft_vocab):
    params, results = SamplingParams(temperature=0, max_tokens=40, logprobs=0), []
    for backend in ({}, TORCH):
        with LLM(TINY, **EXACT, **backend, threads=1, speculate="mtp", draft_tokens=3, draft_vocab=draft_vocab) as llm:
            results.append(llm.generate(["class Error(Exception):\n", "import os\nimport sys\n"], params))
    assert_alike(*results)
    for ours, native in zip(*results, strict=True):
        assert 0 < ours.stats.accepted_tokens < ours.stats.drafted_tokens
        assert draft_vocab or ours.stats.accepted_by_depth == native.stats.accepted_by_depth


def test_a_prefix_moves_between_torch_engines_only(tmp_path):
    model = write_random_model(tmp_path, "kimi_k3")
    with LLM(model, **EXACT, **TORCH) as first, LLM(model, **EXACT, **TORCH) as second, LLM(model, **EXACT) as native:
        second.import_prefix(blob := first.export_prefix(noise(50)))
        params = SamplingParams(seed=0, max_tokens=4, logprobs=0)
        assert_alike(results := second.generate(noise(50), params), native.generate(noise(50), params))
        assert results[0].stats.cached_tokens == 49
        with pytest.raises(OutriderError, match="another model"):
            native.import_prefix(blob)


def test_the_plan_has_the_weights_bytes(random_model):
    options = EXACT | TORCH | {"weights": "bf16"}
    with open_service(random_model, **options) as service:
        loaded = sum(tensor.nbytes for tensor in service.engine.runner.model._weights.values())
    assert plan_memory(ModelFiles(random_model), EngineOptions(**options)).items[0].bytes == loaded


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"device": "cuda"}, "device must be cpu, unless backend is torch"),
        ({"backend": "torch", "weights": "q4"}, "weights must be auto, f32 or bf16"),
        ({"backend": "torch", "device": "cuda:99"}, "cannot use the device 'cuda:99'"),
        ({"backend": "torch", "device": "abacus"}, "cannot use the device 'abacus'"),
    ],
)
def test_what_cannot_run(options, cause):
    with pytest.raises(OutriderError, match=cause):
        LLM(TINY, **options)


def test_a_lack_of_torch_is_found_before_the_model_is_opened(monkeypatch, tmp_path):
    monkeypatch.delitem(sys.modules, "outrider.backends.torch.backend", raising=False)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(OutriderError, match="needs torch"):
        LLM(tmp_path / "absent", backend="torch")


def test_a_group_has_no_more_keys_or_chunks_than_the_plan_allows():
    from outrider.backends.torch.batch import make_batch

    starts = [5] * 40 + [900, 1000, 4000]
    chunks = [Chunk([1], start, slot, range(start // 32 + 1), start, start + 1) for slot, start in enumerate(starts)]
    groups = make_batch(chunks, "cpu", group_keys=2048).groups
    assert [tuple(group.blocks.shape) for group in groups] == [(1, 126), (2, 32), (16, 1), (16, 1), (8, 1)]
    assert sorted(row for group in groups for row in group.rows.flatten().tolist()) == list(range(43))


def test_a_step_that_runs_out_of_memory_says_so_and_the_engine_goes_on(monkeypatch):
    import torch

    def fail(*_):
        raise torch.OutOfMemoryError

    with LLM(TINY, **EXACT, **TORCH) as llm:
        with monkeypatch.context() as patch:
            patch.setattr("outrider.backends.torch.executable.attend", fail)
            with pytest.raises(OutriderError, match="too little memory"):
                llm.logits([1, 2])
        assert np.isfinite(llm.logits([1, 2])).all()


def test_a_numbered_cpu_is_a_cpu():
    assert EngineOptions(backend="torch", device="cpu:0", memory="50%").precision == "f32"
