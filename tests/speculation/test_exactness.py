"""Speculation changes no token and no logprob."""

import random
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outrider import SamplingParams, load_circuit
from outrider.speculation import Proposer
from tests.support import TINY
from tests.support.random_model import write_random_model
from tests.support.stepping import Job, open_service, output_of, poison, run_jobs, simulate_clock

CONTEXT = 96
BASE = {"max_context": CONTEXT, "prefix_cache": False}
TEXTS = [
    "class Error(Exception):\n",
    "import os\nimport sys\n",
    "def __init__(self, name):\n        self.name = name\n\n    def __init__(self, name):\n",
    "<|im_start|>user\nCount to 9.<|im_end|>\n<|im_start|>assistant\n<think>\n",
    "x = [1, 2, 3]\n" * 6,
]


class Insider(Proposer):
    """Knows what the target will say, and goes on past the end. It spoils each guess with the given chance."""

    def __init__(self, continuations, error_rate):
        self.continuations, self.error_rate, self.random = continuations, error_rate, random.Random(0)

    def propose(self, drafts):
        for draft in drafts:
            seen = list(draft.context.tokens)
            future = next(tokens[len(seen) :] for tokens in self.continuations if tokens[: len(seen)] == seen)
            for token in [*future, *[5] * 8]:
                draft.add(token ^ 1 if token < 200 and self.random.random() < self.error_rate else token)


def continuations(jobs, results):
    return [job.prompt + result.token_ids for job, result in zip(jobs, results, strict=True)]


@pytest.fixture(scope="module")
def plain():
    with open_service(TINY, **BASE, speculate="off") as service:
        yield service


@pytest.fixture(scope="module")
def plain_result(plain):
    """Of a job that runs alone. Every drafter and depth meets the same few jobs, so each is run once."""
    results = {}

    def result_of(job):
        if (key := repr((job.prompt, job.params))) not in results:
            [results[key]] = run_jobs(plain, [replace(job, arrival=0)])
        return results[key]

    return result_of


PARAMS = st.builds(
    SamplingParams,
    max_tokens=st.none() | st.integers(1, 50),
    temperature=st.sampled_from([0, 0.4, 0.9]),
    seed=st.integers(0, 99),
    top_k=st.sampled_from([0, 5]),
    top_p=st.sampled_from([1, 0.8]),
    presence_penalty=st.sampled_from([0, 0.7]),
    frequency_penalty=st.sampled_from([0, 0.3]),
    repetition_penalty=st.sampled_from([1, 1.2]),
    stop=st.sampled_from([(), (), ["self"], ["4, 5", "\n\n"]]),
    logprobs=st.just(3),
)
DRAFTERS = {
    "mtp": {"speculate": "mtp"},
    "trimmed mtp": {"speculate": "mtp", "draft_vocab": 300},
    "ngram": {"speculate": "ngram"},
    "memory": {"speculate": "memory"},
    "draft model": {"speculate": "draft"},
    "auto": {"speculate": "auto", "draft_memory": "1MiB"},
    "wrong on purpose": {},
}


@pytest.fixture(scope="module")
def sibling(tmp_path_factory):
    """The fixture with noise in its weights: a hybrid draft model that is often right."""
    import shutil

    import torch
    from safetensors.torch import load_file, save_file

    folder = shutil.copytree(TINY, tmp_path_factory.mktemp("sibling") / "model")
    torch.manual_seed(0)
    tensors = load_file(TINY / "model.safetensors")
    save_file({k: v * (1 + 0.2 * torch.randn_like(v)) for k, v in tensors.items()}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_outputs_equal_plain_decodings(drafter, plain, plain_result, sibling):
    seen = Counter()

    @settings(max_examples=4)
    @given(
        params=st.lists(PARAMS, min_size=len(TEXTS), max_size=len(TEXTS)),
        arrivals=st.lists(st.integers(0, 9), min_size=len(TEXTS), max_size=len(TEXTS)),
        kv_tokens=st.sampled_from([128, 1024]),
        prefill_chunk=st.sampled_from([7, 512]),
    )
    def check(depth, params, arrivals, **shape):
        jobs = [Job(plain.prompts.from_raw(t), *rest) for t, *rest in zip(TEXTS, params, arrivals, strict=True)]
        expected = list(map(plain_result, jobs))
        options = DRAFTERS[drafter] or {"speculate": Insider(continuations(jobs, expected), 0.5)}
        options = options | {"draft_model": sibling if drafter == "draft model" else None}
        with open_service(TINY, **BASE, **shape, **options, draft_tokens=depth) as service:
            poison(service)
            simulate_clock(service)
            results = run_jobs(service, jobs)
        assert list(map(output_of, results)) == list(map(output_of, expected))
        for stats in (result.stats for result in results):
            assert len(stats.drafted_by_depth) <= (depth or 16)
            seen.update(drafted=stats.drafted_tokens, accepted=stats.accepted_tokens, preempted=stats.preemptions)

    for depth in [*range(1, 9), None]:
        seen.clear()
        check(depth)
        assert 0 < seen["accepted"] < seen["drafted"]
        assert seen["preempted"]


@pytest.mark.parametrize(
    ("text", "params", "reason"),
    [
        (TEXTS[3], {}, "stop"),
        (TEXTS[3], {"stop": ["3, 4"]}, "stop"),
        (TEXTS[0], {"max_tokens": 21}, "length"),
        (TEXTS[0], {"ignore_eos": True}, "length"),
    ],
    ids=["end token", "stop string", "max_tokens", "context"],
)
def test_an_end_at_each_place_in_a_draft(text, params, reason, plain):
    jobs = [Job(plain.prompts.from_raw(text), SamplingParams(temperature=0, logprobs=0, **params))]
    [expected] = run_jobs(plain, jobs)
    assert expected.finish_reason == reason
    endless = run_jobs(plain, [replace(jobs[0], params=SamplingParams(temperature=0, ignore_eos=True))])
    cut_short = 0
    for depth in range(1, 9):
        with open_service(TINY, **BASE, speculate=Insider(continuations(jobs, endless), 0), draft_tokens=depth) as fast:
            [result] = run_jobs(fast, jobs)
        assert output_of(result) == output_of(expected)
        stats = result.stats
        cut_short += stats.accepted_tokens < stats.drafted_tokens or len(set(stats.drafted_by_depth)) > 1
    assert cut_short >= 3


@pytest.mark.kernels
@pytest.mark.parametrize("formats", [("f32", "f32", "f32"), ("q8", "f16", "f32"), ("q4", "q8", "bf16")], ids="-".join)
def test_every_family_rolls_back_with_every_drafter(random_model, formats, isa, tmp_path):
    options = BASE | dict(zip(("weights", "kv_cache_dtype", "ssm_h_storage"), formats, strict=True))
    # The bias leaves three tokens to choose from, so that even a random drafter is often right.
    params = SamplingParams(max_tokens=40, ignore_eos=True, logprobs=9, logit_bias=dict.fromkeys((3, 4, 5), 30))
    jobs = [Job([seed + 3, 4] * (4 * seed + 1), replace(params, seed=seed), seed) for seed in range(4)]
    with open_service(random_model, **options, speculate="off") as service:
        expected = run_jobs(service, jobs)
    drafters = [{"speculate": Insider(continuations(jobs, expected), 0.25)}, {"speculate": "ngram"}]
    drafters += [{"speculate": "memory"}] * (formats[0] == "q4")
    drafters += [{"speculate": "draft", "draft_model": write_random_model(tmp_path, "qwen35", seed=1)}]
    drafters += [{"speculate": "mtp", "draft_vocab": 64}] if load_circuit(random_model).draft else []
    for drafter in drafters:
        with open_service(random_model, **options, **drafter, draft_tokens=8, threads=3, kv_tokens=160) as service:
            poison(service)
            results = run_jobs(service, jobs)
        assert list(map(output_of, results)) == list(map(output_of, expected))
        # Several rows in a row were replayed, and others dropped.
        assert any(sum(result.stats.accepted_by_depth[1:]) for result in results)
        assert any(result.stats.accepted_tokens < result.stats.drafted_tokens for result in results)


@pytest.mark.parametrize("depth", [1, 5])
def test_a_model_that_drafts_for_itself_is_always_accepted(random_model, depth):
    params = SamplingParams(temperature=0.7, top_k=50, seed=1, frequency_penalty=0.5, max_tokens=60, ignore_eos=True)
    options = {"speculate": "draft", "draft_model": random_model, "draft_tokens": depth, "prefill_chunk": 5}
    with open_service(random_model, **BASE, **options) as service:
        for result in run_jobs(service, [Job([3], params), Job(list(range(30)), params, 2)]):
            assert result.stats.accepted_tokens == result.stats.drafted_tokens >= 29
