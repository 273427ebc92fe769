"""The ops that only some families use: each against its equations, and all under the promise."""

import random
from functools import partial

import numpy as np
import pytest

from outrider import SamplingParams
from outrider.backends.native import weight_cache
from outrider.backends.native._native import usable_isas
from outrider.circuit import DRAFT
from outrider.speculation import Proposer
from tests.support.blocks import BLOCKS, END_TOKEN, biased_experts, write_blocks
from tests.support.heads import write_head
from tests.support.random_model import write_random_model
from tests.support.stepping import Job, open_service, output_of, poison, run_jobs, watch_drafts, watch_steps

F32 = {"weights": "f32", "kv_cache_dtype": "f32", "ssm_h_storage": "f32"}
PLAIN = {"speculate": "off", "prefix_cache": False, "max_context": 640}
FORMATS = [{}, {"weights": "q4", "kv_cache_dtype": "q8", "ssm_h_storage": "bf16"}]
STATEFUL = [name for name in BLOCKS if name not in ("gates", "groups", "biased_experts", "ungated_experts")]


def noise(length, seed=0):
    return random.Random(seed).choices([*range(200), *[END_TOKEN] * 10], k=length)


def sampled(length, seed=0):
    return SamplingParams(temperature=0.9, seed=seed, max_tokens=length, ignore_eos=True, logprobs=5)


def logits(model, tokens, **options):
    with open_service(model, **PLAIN | options) as service:
        poison(service)
        return run_jobs(service, [Job(tokens)])[0]


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_computes_its_equations_on_every_kernel_set_and_in_torch(name, monkeypatch, tmp_path):
    from tests.support.block_maths import logits_of  # it needs torch

    model, tokens = write_blocks(monkeypatch, tmp_path, [name]), noise(560)
    expected = logits_of(model, name, tokens)
    np.testing.assert_allclose(logits(model, tokens, **F32, prefill_chunk=250, backend="torch"), expected, 0, 1e-4)
    for isa in usable_isas():
        monkeypatch.setenv("OUTRIDER_ISA", isa)
        np.testing.assert_allclose(logits(model, tokens, **F32, prefill_chunk=250), expected, 0, 1e-4)


@pytest.mark.kernels
def test_a_kernel_set_agrees_with_the_plainest_one(isa, monkeypatch, tmp_path):
    """It carries the test above to emulated processors, which have no torch."""
    model = write_blocks(monkeypatch, tmp_path, BLOCKS)
    found = logits(model, noise(300), **F32)
    monkeypatch.setenv("OUTRIDER_ISA", "portable")
    np.testing.assert_allclose(found, logits(model, noise(300), **F32), 0, 1e-4)


@pytest.mark.kernels
@pytest.mark.parametrize("formats", FORMATS, ids=["default", "smallest"])
def test_no_bit_depends_on_chunks_threads_batch_mates_or_preemption(formats, isa, monkeypatch, tmp_path):
    model = write_blocks(monkeypatch, tmp_path, BLOCKS)
    jobs = [Job(noise(length, length), sampled(new), length % 5) for length, new in ((1, 40), (90, 45), (247, 14))]
    jobs.append(Job(noise(540)))
    with open_service(model, **PLAIN, **formats, max_seqs=1) as alone:
        *expected, expected_logits = run_jobs(alone, jobs)
    assert np.isfinite(expected_logits).all()
    for threads, chunk in ((1, 5), (3, 33), (2, 203)):
        shape = {"threads": threads, "prefill_chunk": chunk}
        with open_service(model, **PLAIN, **formats, **shape) as service:
            poison(service)
            *results, found = run_jobs(service, jobs)
        assert np.array_equal(found, expected_logits)
        assert list(map(output_of, results)) == list(map(output_of, expected))
    with open_service(model, **PLAIN | {"max_context": 288}, **formats, kv_tokens=384) as service:
        poison(service)
        results = run_jobs(service, jobs[:3])
    assert list(map(output_of, results)) == list(map(output_of, expected))
    assert any(result.stats.preemptions for result in results)


@pytest.mark.kernels
@pytest.mark.parametrize("formats", FORMATS, ids=["default", "smallest"])
def test_drafts_and_hits_from_memory_and_disk_change_no_bit(formats, isa, monkeypatch, tmp_path):
    """The hits and the rejected drafts lie inside some windows, at the edge of others, and beyond a ring's end."""
    model, other = (write_blocks(monkeypatch, tmp_path / str(seed), STATEFUL, seed) for seed in range(2))
    lengths = (40, 65, 268, 400)
    jobs = [Job(noise(length, length), sampled(12), arrival) for arrival in (0, 20) for length in lengths]
    with open_service(model, **PLAIN, **formats) as service:
        expected = run_jobs(service, jobs)
    options = formats | {"max_context": 640, "draft_model": other, "draft_tokens": 3, "cache_dir": tmp_path / "cache"}
    hits = [length - 1 for length in lengths]
    for cached_tokens in ([0] * len(hits) + hits, hits + hits):
        with open_service(model, **options) as service:
            poison(service)
            results = run_jobs(service, jobs)
        assert list(map(output_of, results)) == list(map(output_of, expected))
        assert [result.stats.cached_tokens for result in results] == cached_tokens
        assert all(result.stats.accepted_tokens < result.stats.drafted_tokens for result in results)
        assert any(result.stats.accepted_tokens for result in results)


@pytest.mark.parametrize("kv_format", ["f32", "q8"])
def test_torch_drafts_and_resumes_as_it_runs_plainly(kv_format, monkeypatch, tmp_path):
    names = [name for name in STATEFUL if kv_format == "f32" or name in ("full", "window")]
    model, other = (write_blocks(monkeypatch, tmp_path / str(seed), names, seed) for seed in range(2))
    options = F32 | {"backend": "torch", "max_context": 640, "kv_cache_dtype": kv_format}
    jobs = [Job(noise(length, length), sampled(10)) for length in (62, 200)]
    with open_service(model, **options | PLAIN) as service:
        expected = run_jobs(service, jobs)
    for cached_tokens in ([0, 0], [61, 199]):
        with open_service(model, **options, draft_model=other, draft_tokens=2, cache_dir=tmp_path / "cache") as service:
            poison(service)
            results = run_jobs(service, jobs)
        assert [result.stats.cached_tokens for result in results] == cached_tokens
        for result, plain in zip(results, expected, strict=True):
            assert result.token_ids == plain.token_ids
            np.testing.assert_allclose(result.logprobs, plain.logprobs, 0, 1e-3)


def test_cached_weights_serve_only_a_circuit_that_reads_the_same_columns(monkeypatch, tmp_path):
    model = write_blocks(monkeypatch, tmp_path / "model", ["biased_experts"])
    monkeypatch.setattr(weight_cache, "LEAST_BYTES", 1)
    for first_gate in (0, 1):
        monkeypatch.setitem(BLOCKS, "biased_experts", partial(biased_experts, first_gate=first_gate))
        monkeypatch.setenv("OUTRIDER_WEIGHT_CACHE", str(tmp_path / "weights"))
        cached = logits(model, noise(5))
        monkeypatch.setenv("OUTRIDER_WEIGHT_CACHE", "off")
        np.testing.assert_array_equal(cached, logits(model, noise(5)))


def test_a_head_scores_its_trimmed_and_rare_tokens_with_the_gain_and_cap_of_the_logits(monkeypatch, tmp_path):
    """The prompt has every token, so the two together are the whole vocabulary."""
    model = write_blocks(monkeypatch, tmp_path / "model", ["full", "window"])
    head, confidences = write_head(tmp_path / "head", model, range(203)), []
    for draft_vocab in (203, 20):
        with open_service(model, **F32, draft_head=head, draft_tokens=1, draft_vocab=draft_vocab) as service:
            runner, seen = service.engine.runner, []

            def watched(batch, step=runner.step, seen=seen):
                outputs = step(batch)
                seen += [pick.confidence for output in outputs for pick in output.picks if batch.graph == DRAFT]
                return outputs

            runner.step = watched
            run_jobs(service, [Job(list(range(203)), sampled(6))])
        confidences.append(seen)
    assert confidences[0]
    np.testing.assert_allclose(*confidences, rtol=0.02)  # the rare tokens' rows are in bf16


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_head_may_read_more_than_the_final_hidden_state(backend, monkeypatch, tmp_path):
    model = write_blocks(monkeypatch, tmp_path, ["full", "window"], wide_head=True)
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    jobs, options = [Job(list(range(203)), params, arrival) for arrival in (0, 20)], F32 | {"backend": backend}
    with open_service(model, **options, **PLAIN) as service:
        expected = run_jobs(service, jobs)
    for draft_vocab in (100, 203):
        with open_service(model, **options, speculate="mtp", draft_tokens=2, draft_vocab=draft_vocab) as service:
            poison(service)
            drafts = watch_drafts(service)
            results = run_jobs(service, jobs)
        assert list(map(output_of, results)) == list(map(output_of, expected))
        assert results[1].stats.cached_tokens == 202
    assert drafts  # the last, whose scores are not quantised
    assert [set(draft) for draft in drafts.values()] == [{before[-1]} for before in drafts]


def test_a_head_of_latent_attention_never_sees_position_0_on_either_backend(tmp_path):
    """The head has no row there, so the poison stays."""
    model, found = write_random_model(tmp_path, "glm4_moe_lite", num_nextn_predict_layers=1), []
    for backend in ("native", "torch"):
        with open_service(model, **F32, backend=backend, speculate="mtp", draft_tokens=2) as service:
            poison(service)
            found.append(watch_drafts(service))
            run_jobs(service, [Job(noise(5), sampled(8))])
    assert max(map(len, found[0].values())) == 2
    assert found[0] == found[1]


@pytest.mark.kernels
def test_a_prompt_that_skips_the_layers_after_its_last_state_changes_no_bit(isa, monkeypatch, tmp_path):
    """They attend to a ring, and read values from before them. A proposer makes the engine compute every row."""

    class Idle(Proposer):
        def propose(self, drafts):
            pass

    model = write_blocks(monkeypatch, tmp_path, ["full", "shared_window", "groups", "biased_experts"])
    jobs = [Job(noise(length, length), sampled(4), arrival) for length, arrival in ((3, 0), (590, 2), (140, 1))]
    jobs += [Job(noise(60)), Job(noise(380), arrival=1)]  # the second's rows outrun the ring, behind another's
    found = []
    for speculate in ("off", Idle()):
        with open_service(model, **PLAIN | {"speculate": speculate}, prefill_chunk=500) as service:
            poison(service)
            batches = watch_steps(service)
            *results, few_rows, many_rows = run_jobs(service, jobs)
        assert {batch.needs_all_hidden for batch in batches} == {speculate != "off"}
        found.append((list(map(output_of, results)), few_rows.tobytes(), many_rows.tobytes()))
    assert found[0] == found[1]
