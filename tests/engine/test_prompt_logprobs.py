"""A prompt's logprobs are those of generation, and the choices of a question share their context."""

import random
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from outrider import LLM, OutriderError, SamplingParams
from outrider.circuit import FORWARD
from tests.support import TINY
from tests.support.on_gpu import ON_GPU, SIZES, needs_gpu
from tests.support.random_model import rows_run_again, write_random_model
from tests.support.stepping import Job, add, open_service, run_jobs, watch_steps

SCORE = SamplingParams(max_tokens=0, prompt_logprobs=1)
AS_THE_HARNESS = SamplingParams(max_tokens=1, temperature=0, logprobs=1, prompt_logprobs=1)
FAMILIES = ["llama", "qwen35", "gemma4"]  # paged KV; recurrent state and an MTP head; rings


def noise(length, seed=0):
    return random.Random(seed).choices(range(3, 200), k=length)


def scores_of(result):
    return result.prompt_logprobs, result.prompt_top_logprobs


def count_rows(service, jobs):
    batches = watch_steps(service)
    results = run_jobs(service, jobs)
    return results, sum(len(chunk.tokens) for batch in batches if batch.graph == FORWARD for chunk in batch.chunks)


def assert_scores_as_it_generates(service, length):
    params = SamplingParams(max_tokens=length, seed=1, ignore_eos=True, logprobs=3, presence_penalty=1)
    [written] = run_jobs(service, [Job([5], params)])
    prompt = [5, *written.token_ids]
    [scored] = run_jobs(service, [Job(prompt[:-1], replace(params, max_tokens=1, prompt_logprobs=3))])
    assert scores_of(scored) == ([None, *written.logprobs[:-1]], [None, *written.top_logprobs[:-1]])
    assert scored.top_logprobs == written.top_logprobs[-1:]


def test_every_family_scores_as_it_generates(random_model):
    with open_service(random_model, max_context=128) as service:
        assert_scores_as_it_generates(service, 45)


@needs_gpu
def test_a_gpu_scores_as_it_generates_and_as_the_cpu(random_models):
    job = Job(noise(50), replace(AS_THE_HARNESS, prompt_logprobs=2))
    with open_service(random_models["llama"], **SIZES, arithmetic="universal") as service:
        [expected] = run_jobs(service, [job])
    with open_service(random_models["llama"], **SIZES, **ON_GPU) as service:
        [result] = run_jobs(service, [job])
        assert_scores_as_it_generates(service, 4)
    assert (scores_of(result), result.logprobs) == (scores_of(expected), expected.logprobs)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_they_are_the_log_softmax_of_the_logits(backend):
    prompt = noise(50)
    with LLM(TINY, backend=backend, weights="f32", kv_cache_dtype="f32", threads=1, prefill_chunk=40) as llm:
        [result], logits = llm.generate(prompt, SCORE), llm.logits(prompt).astype(np.float64)
    expected = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    assert (result.token_ids, result.text, result.finish_reason) == ([], "", "length")
    assert result.prompt_logprobs[0] is result.prompt_top_logprobs[0] is None
    np.testing.assert_allclose(result.prompt_logprobs[1:], expected[range(len(prompt) - 1), prompt[1:]], atol=1e-4)
    assert [top[0][0] for top in result.prompt_top_logprobs[1:]] == expected[:-1].argmax(axis=1).tolist()


@pytest.mark.parametrize("family", FAMILIES)
def test_no_chunk_batch_preemption_or_cache_changes_a_bit(random_models, family):
    rng, model = random.Random(family), random_models[family]
    jobs = []
    for index in range(14):
        prompt = noise(rng.choice([0, 9, 33, 70]), index % 2) + noise(rng.randrange(1, 30), rng.randrange(4))
        top = rng.choice([None, 0, 1, 1, 1])
        params = SamplingParams(max_tokens=rng.choice([1, 50, int(top is None)]), prompt_logprobs=top, seed=index)
        jobs.append(Job(prompt, replace(params, ignore_eos=True), rng.randrange(12)))
    with open_service(model, prefix_cache=False, speculate="off", max_context=160) as service:
        expected = [run_jobs(service, [replace(job, arrival=0)])[0] for job in jobs]
    preemptions = cached = 0
    for options in ({"prefill_chunk": 5, "kv_tokens": 192}, {"cache_memory": "200KiB"}, {"draft_tokens": 2}):
        with open_service(model, max_context=160, **options) as service:
            results = run_jobs(service, jobs)
        assert [(r.token_ids, scores_of(r)) for r in results] == [(r.token_ids, scores_of(r)) for r in expected]
        preemptions += sum(result.stats.preemptions for result in results)
        cached += sum(result.stats.cached_tokens for result in results if result.prompt_logprobs)
    assert preemptions
    assert cached


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("context", [12, 150])
def test_choices_that_come_together_compute_their_context_once(random_models, family, context):
    choices = [[index, *noise(length, index)] for index, length in enumerate([9, 4, 0, 20], 200 - 4)]
    with open_service(random_models[family], speculate="off") as service:
        _, rows = count_rows(service, [Job(noise(context, 9) + choice, AS_THE_HARNESS) for choice in choices])
    # The context's last row gives each choice's first logprob.
    assert rows == context - 1 + sum(1 + len(choice) for choice in choices)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("gap", [1, 2, 40], ids=["concurrent", "later", "in-turn"])
@pytest.mark.parametrize("length", [1, 7, 30])
def test_separate_choices_compute_at_most_the_end_of_their_context_again(random_models, family, gap, length):
    model, context = random_models[family], noise(300, 9)
    jobs = [Job([*context, i, *noise(length - 1, i)], AS_THE_HARNESS, i * gap) for i in range(4)]
    with open_service(model, prefill_chunk=128) as service:
        _, rows = count_rows(service, jobs)
        once = len(context) - 1 + 4 * (1 + length) + 3 * rows_run_again(model)
        is_guessed = service.engine.cache.has_snapshots and gap > 1
    assert once <= rows <= once + is_guessed * (3 * length + 4)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("steps", [0, 1, 3])
def test_choices_go_on_when_the_one_that_they_wait_for_is_cancelled(random_models, family, steps):
    prompts = [noise(60, 9) + noise(5, index) for index in range(3)]
    with open_service(random_models[family], prefill_chunk=16) as service:
        first, *others = (add(service, prompt, SCORE) for prompt in prompts)
        for _ in range(steps):
            service.engine.step()
        assert len(service.engine.scheduler.running) == min(steps, 1)
        first.cancel()
        for _ in range(12):
            service.engine.step()
        assert service.engine.is_idle
        alone = run_jobs(service, [Job(prompt, replace(SCORE, cache_salt=str(prompt))) for prompt in prompts[1:]])
    assert [scores_of(other.result()) for other in others] == list(map(scores_of, alone))


def test_a_hybrid_resumes_just_where_a_question_ends():
    question = "Question: What does the function return when the list is empty?\nAnswer:"
    with LLM(TINY, threads=1) as llm:
        choices = [" it raises an error, as there is no first item", " None", " the default value", " zero"]
        cached = [llm.generate(question + choice, AS_THE_HARNESS)[0].stats.cached_tokens for choice in choices]
        assert cached == [0, *[len(llm.tokenize(question)) - 1] * 3]


def test_salts_share_nothing(random_models):
    prompt = noise(60)
    with open_service(random_models["llama"]) as service:

        def cached(params):
            return run_jobs(service, [Job(prompt, params)])[0].stats.cached_tokens

        assert [cached(SCORE), cached(SCORE)] == [0, 59]
        assert cached(SamplingParams(max_tokens=1, cache_salt="b")) == 0  # which leaves state, but no logprobs
        assert cached(replace(SCORE, cache_salt="b")) == 0


def test_remembered_logprobs_stay_within_their_budget(random_models):
    with open_service(random_models["llama"], cache_memory="100KiB") as service:
        remembered = service.engine._caching.scores
        jobs = [Job(noise(200, seed), replace(SCORE, prompt_logprobs=20)) for seed in range(6)]
        first = run_jobs(service, jobs)
        assert remembered.budget_bytes * 0.9 < remembered.used_bytes <= remembered.budget_bytes < 6 * 200 * 20 * 12
        assert list(map(scores_of, run_jobs(service, jobs))) == list(map(scores_of, first))


def test_it_holds_no_vocabulary_for_each_token(tmp_path):
    with open_service(write_random_model(tmp_path, "llama", vocab_size=8000)) as service:
        generation = add(service, noise(500), SCORE)
        tracemalloc.start()
        while not generation.has_ended:
            service.engine.step()
        _, most_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert len(generation.result().prompt_logprobs) == 500
    assert most_bytes < 32 * 8000 * 4


def test_the_shortest_and_the_longest_prompt(random_models):
    with LLM(random_models["qwen35"], threads=1, max_context=64) as llm:
        assert [len(result.prompt_logprobs) for result in llm.generate([[7], noise(64)], SCORE)] == [1, 64]
        assert llm.generate([7], SamplingParams(max_tokens=1))[0].prompt_logprobs is None
        with pytest.raises(OutriderError, match="is longer than the context"):
            llm.generate(noise(65), SCORE)


def test_logits_that_are_not_finite_fail_only_their_request(tmp_path):
    file = write_random_model(tmp_path, "llama") / "model.safetensors"
    tensors = load_file(file)
    tensors["model.embed_tokens.weight"][201] = np.nan
    save_file(tensors, file)
    with LLM(tmp_path, threads=1, weights="f32") as llm:
        for _ in range(2):
            with pytest.raises(OutriderError, match="The prompt cannot be scored"):
                llm.generate([*noise(20), 201, 5, 6], SCORE)
        assert np.isfinite(llm.generate(noise(20), SCORE)[0].prompt_logprobs[1:]).all()
