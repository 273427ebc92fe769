"""The noise depends on seed, position and token alone. So once a plain draw is known to follow the softmax, every
other option can be checked exactly: it must pick what a plain draw picks from the reference's processed logits."""

import json
import shutil

import numpy as np
import pytest
from scipy.special import log_softmax, softmax
from scipy.stats import chi2_contingency, chisquare

from outrider import LLM, OutriderError, SamplingParams
from outrider.backends.native._native import SAMPLER_BYTES_PER_TOKEN, Device, Sampler
from outrider.backends.native.device import choose_isa
from tests.support import TINY
from tests.support.random_model import write_random_model

PLAIN = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "seed": 0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
}
PROMPT = [5, 17, 17, 40, 101, 9]


def new_sampler(num_tokens, prompt=(), bias=(), device=None, **rule):
    return Sampler(device or Device(choose_isa(), 1), num_tokens, prompt, bias=bias, **PLAIN | rule)


def scratch_for(logits):
    return np.zeros(len(logits) * SAMPLER_BYTES_PER_TOKEN, np.uint8)


def draw(logits, positions, **rule):
    logits = np.array(logits, np.float32)
    sampler, scratch = new_sampler(len(logits), **rule), scratch_for(logits)
    return [sampler.pick(logits, position, scratch) for position in positions]


def draw_by_seed(logits, seeds, **rule):
    device, scratch = Device(choose_isa(), 1), scratch_for(logits)
    return [new_sampler(len(logits), device=device, seed=seed, **rule).pick(logits, 7, scratch) for seed in seeds]


def random_logits(size, spread=1.0):
    return np.random.default_rng(size).normal(0, spread, size).astype(np.float32)


def p_value(tokens, logits, temperature):
    expected = softmax(logits.astype(np.float64) / temperature) * len(tokens)
    counts = np.bincount(tokens, minlength=len(logits))
    bins = np.unique(np.where(expected < 10, -1, np.arange(len(logits))), return_inverse=True)[1]  # pools the rare
    return chisquare(np.bincount(bins, counts), np.bincount(bins, expected)).pvalue


def reference_scores(logits, prompt=(), output=(), *, logit_bias=None, **options):
    import torch
    from transformers.generation import logits_process as hf

    rule = PLAIN | options
    history, scores = torch.tensor([[*prompt, *output]], dtype=torch.long), torch.tensor(logits)[None]
    if logit_bias:
        scores = hf.SequenceBiasLogitsProcessor({(token,): bias for token, bias in logit_bias.items()})(history, scores)
    scores = hf.RepetitionPenaltyLogitsProcessor(rule["repetition_penalty"])(history, scores)
    counts = np.bincount(np.array(output, int), minlength=len(logits))
    scores = scores - torch.tensor(rule["presence_penalty"] * (counts > 0) + rule["frequency_penalty"] * counts)
    for processor in (
        hf.TemperatureLogitsWarper(rule["temperature"]),
        hf.TopKLogitsWarper(rule["top_k"] or len(logits)),
        hf.TopPLogitsWarper(rule["top_p"]),
        hf.MinPLogitsWarper(rule["min_p"]),
    ):
        scores = processor(history, scores)
    return scores[0].numpy()


def name_options(options):
    return ",".join(options) if isinstance(options, dict) else None


@pytest.fixture(scope="module")
def llm(random_models):
    with LLM(random_models["llama"], threads=1) as llm:
        yield llm


@pytest.mark.kernels
@pytest.mark.parametrize("temperature", [0.3, 1.0, 2.5])
@pytest.mark.parametrize("vary", [draw, draw_by_seed], ids=["positions", "seeds"])
def test_samples_follow_the_softmax(vary, temperature):
    logits = random_logits(37, 1.5)
    tokens = vary(logits, range(20_000), temperature=temperature)
    assert p_value(tokens, logits, temperature) > 1e-3
    assert p_value(tokens, logits, temperature * 1.15) < 1e-6  # the test has the power to see a small fault


@pytest.mark.kernels
def test_the_long_tail_gets_its_share():
    logits = np.zeros(2500, np.float32)
    logits[1234] = np.log(2499)
    assert p_value(draw(logits, range(4000)), logits, 1) > 1e-3


def gumbel_noise(seed, position, count):
    def mix(x):
        x = (x ^ x >> 30) * np.uint64(0xBF58476D1CE4E5B9)
        x = (x ^ x >> 27) * np.uint64(0x94D049BB133111EB)
        return x ^ x >> 31

    stride = np.array([0x9E3779B97F4A7C15], np.uint64)
    key = mix(mix(seed + stride) + position * stride)
    return -np.log(-np.log((mix(key + np.arange(1, count + 1, dtype=np.uint64) * stride) >> 11) * 2.0**-53))


@pytest.mark.kernels
@pytest.mark.parametrize("temperature", [0.05, 0.7, 50])
@pytest.mark.parametrize("top_k", [0, 40, 3000])
@pytest.mark.parametrize("size", [512, 5003])
def test_no_short_cut_loses_the_winner(size, top_k, temperature):
    logits = random_logits(size)
    logits[64:200] = -np.inf
    scores = np.where(logits >= np.sort(logits)[-min(top_k, size)], logits.astype(np.float64) / temperature, -np.inf)
    expected = [np.argmax(scores + gumbel_noise(9, position, size)) for position in range(300)]
    assert draw(logits, range(300), temperature=temperature, top_k=top_k, seed=9) == expected


@pytest.mark.kernels
@pytest.mark.parametrize(("seed", "first_position"), [(0, 1), (1, 0), (1, 1), (2**32, 0), (2**63, 0)])
def test_neighbouring_draws_are_independent(seed, first_position):
    pairs = np.zeros((5, 5))
    others = draw([0] * 5, range(first_position, first_position + 5000), seed=seed)
    np.add.at(pairs, (draw([0] * 5, range(5000)), others), 1)
    assert chi2_contingency(pairs).pvalue > 1e-3


def test_generated_tokens_follow_the_models_softmax(llm):
    params = [SamplingParams(max_tokens=1, temperature=0.8, seed=seed) for seed in range(3000)]
    tokens = [result.token_ids[0] for result in llm.generate([[5]] * len(params), params)]
    [logits] = llm.logits([5])
    assert p_value(tokens, logits, 0.8) > 1e-3
    assert p_value(tokens, logits, 1.0) < 1e-6


@pytest.mark.parametrize(
    "rule",
    [
        {"top_k": 1},
        {"top_k": 7},
        {"top_k": 5000},
        {"top_p": 0.01},
        {"top_p": 0.6},
        {"top_p": 0.95, "temperature": 2.0},
        {"min_p": 0.2},
        {"min_p": 0.1, "temperature": 0.5},
        {"min_p": 1.0},
        {"top_k": 12, "top_p": 0.7},
        {"top_k": 12, "min_p": 0.6},
        {"top_p": 0.5, "min_p": 0.15},
        {"top_k": 20, "top_p": 0.9, "min_p": 0.3, "temperature": 1.3},
    ],
    ids=name_options,
)
def test_filters_match_transformers(isa, rule):
    few = random_logits(45, 0.7)
    assert set(draw(few, range(3000), **rule)) == set(np.flatnonzero(reference_scores(few, **rule) > -np.inf))
    many = random_logits(2500, 3)
    assert draw(many, range(200), **rule) == draw(reference_scores(many, **rule), range(200))


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("rule", "kept"),
    [
        ({"top_p": 0.75}, {0, 1, 2}),
        ({"top_k": 3, "top_p": 0.75}, {0, 1}),  # of the 0.9 that top-k leaves, two tokens have 0.78
        ({"top_p": 0.75, "min_p": 0.4}, {0, 1, 2}),  # with min-p first, it would be as above
        ({"top_p": 0.75, "temperature": 0.5}, {0, 1}),
        ({"min_p": 0.4, "temperature": 0.5}, {0, 1}),
        ({"top_k": 2, "bias": [(3, 1.3)]}, {0, 3}),
    ],
    ids=name_options,
)
def test_the_order_of_filters(isa, rule, kept):
    assert set(draw(np.log([0.4, 0.3, 0.2, 0.1]), range(300), **rule)) == kept


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("rule", "num_kept"), [({"temperature": 0}, 1), ({"top_k": 3}, 3), ({"top_p": 0.3}, 2), ({"min_p": 1.0}, 5)]
)
def test_ties_go_to_the_lowest_ids(isa, rule, num_kept):
    tied = [3, 20, 1023, 1024, 2100]
    logits = np.full(2101, -30.0)
    logits[tied] = 2
    assert set(draw(logits, range(100), **rule)) == set(tied[:num_kept])


@pytest.mark.kernels
@pytest.mark.parametrize("rule", [{}, {"temperature": 0}, {"top_k": 2}, {"top_p": 0.5}, {"min_p": 0.5}])
def test_logits_that_are_not_finite(isa, rule):
    for size in (1, 19, 1030):
        logits = np.full(size, -np.inf)
        assert draw(logits, [0], **rule) == [-1]
        logits[size // 2] = -1e30
        assert set(draw(logits, range(20), **rule)) == {size // 2}
        for index in (0, size - 1):
            for poison in (np.nan, np.inf):
                assert draw(np.where(np.arange(size) == index, poison, 0), [0], **rule) == [-1]


@pytest.mark.kernels
@pytest.mark.parametrize("rule", [{}, {"top_p": 0.9}, {"top_k": 5, "top_p": 0.9}, {"min_p": 0.1}])
def test_a_vanishing_temperature_is_greedy(isa, rule):
    logits = random_logits(203, 5)
    assert set(draw(logits, range(20), temperature=5e-324, **rule)) == {logits.argmax()}


@pytest.mark.kernels
@pytest.mark.parametrize("size", [1, 15, 1024, 2500])
def test_the_normaliser_and_the_likeliest_tokens(isa, size):
    logits = random_logits(size, 4).round(1) + 100
    sampler = new_sampler(size)
    assert logits - sampler.log_sum_exp(logits) == pytest.approx(log_softmax(logits), abs=1e-4)
    for count in (0, 1, 7, size + 1):
        assert sampler.likeliest(logits, count, scratch_for(logits)) == list(np.argsort(-logits, kind="stable")[:count])


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.4},
        {"top_k": 3},
        {"top_p": 0.4},
        {"min_p": 0.3},
        {"repetition_penalty": 1.8},
        {"repetition_penalty": 0.5},
        {"presence_penalty": 1.5},
        {"presence_penalty": -3.0},
        {"frequency_penalty": 1.5},
        {"frequency_penalty": -1.0},
        {"logit_bias": {3: 4.0, 17: 3.0, 202: 3.5, 9: -np.inf}},
        {
            "logit_bias": {3: 7.0, 17: 6.0, 40: 5.0},
            "repetition_penalty": 1.5,
            "presence_penalty": 0.4,
            "frequency_penalty": 0.3,
            "temperature": 1.4,
            "top_k": 30,
            "top_p": 0.9,
            "min_p": 0.05,
        },
    ],
    ids=name_options,
)
def test_each_option_acts_on_every_token_as_in_the_reference(llm, options):
    common = {"max_tokens": 60, "ignore_eos": True, "seed": 11, "temperature": 1.0}
    output, plain = (llm.generate(PROMPT, SamplingParams(**common | own))[0].token_ids for own in (options, {}))
    rows = llm.logits(PROMPT + output)[len(PROMPT) - 1 : -1]
    expected = [
        draw(reference_scores(row, PROMPT, output[:index], **options), [len(PROMPT) + index], seed=11)[0]
        for index, row in enumerate(rows)
    ]
    assert output == expected
    assert output != plain


def test_greedy_takes_the_argmax_whatever_the_seed(llm):
    params = [SamplingParams(max_tokens=20, temperature=0, ignore_eos=True, seed=seed) for seed in (1, 2)]
    for result in llm.generate([PROMPT] * 2, params):
        assert result.token_ids == list(llm.logits(PROMPT + result.token_ids)[len(PROMPT) - 1 : -1].argmax(axis=1))


def test_banning_every_token_is_an_error(llm):
    with pytest.raises(OutriderError, match="logit_bias"):
        llm.generate(PROMPT, SamplingParams(logit_bias=dict.fromkeys(range(203), -np.inf)))


@pytest.mark.parametrize("ban", [-np.inf, -1e300])
@pytest.mark.parametrize("repetition_penalty", [1e-300, 100])
def test_extreme_penalties_keep_a_ban(llm, ban, repetition_penalty):
    params = SamplingParams(max_tokens=5, seed=0, logit_bias={17: ban}, repetition_penalty=repetition_penalty)
    assert 17 not in llm.generate(PROMPT, params)[0].token_ids


def test_ids_beyond_the_tokenizer_are_never_sampled(tmp_path):
    folder = write_random_model(tmp_path, "llama", vocab_size=4096)
    params = SamplingParams(max_tokens=100, ignore_eos=True, seed=0, logprobs=5, logit_bias={2040: 5, 2041: 5})
    with LLM(folder, threads=1) as llm:
        assert sum(token > 2040 for token in llm.generate(PROMPT, params)[0].token_ids) > 20
    shutil.copy(TINY / "tokenizer.json", folder)
    with LLM(folder, threads=1) as llm:
        [result] = llm.generate(PROMPT, params)
    assert max(result.token_ids) == 2040
    assert max(token for top in result.top_logprobs for token, _ in top) <= 2040


@pytest.mark.parametrize("count", [0, 4, 1000])
def test_logprobs_come_before_temperature_bias_and_penalties(llm, count):
    params = SamplingParams(
        max_tokens=12, seed=1, logprobs=count, temperature=1.7, top_k=9, logit_bias={17: 4}, repetition_penalty=1.5
    )
    [result] = llm.generate(PROMPT, params)
    rows = log_softmax(llm.logits(PROMPT + result.token_ids)[len(PROMPT) - 1 : -1].astype(np.float64), axis=1)
    for row, token, logprob, top in zip(rows, result.token_ids, result.logprobs, result.top_logprobs, strict=True):
        assert logprob == pytest.approx(row[token], abs=1e-5)
        assert top == [(best, pytest.approx(row[best], abs=1e-5)) for best in np.argsort(-row)[:count]]


def test_logprobs_are_absent_unless_asked_for(llm):
    [result] = llm.generate(PROMPT, SamplingParams(max_tokens=1))
    assert result.logprobs is result.top_logprobs is None


def test_a_results_seed_repeats_it(llm):
    seeds = [None, None, 0, -1, 2**32, 2**63]
    first = llm.generate([PROMPT] * 6, [SamplingParams(max_tokens=30, ignore_eos=True, seed=seed) for seed in seeds])
    assert [result.seed for result in first[2:]] == seeds[2:]
    assert len({tuple(result.token_ids) for result in first}) == len(seeds)
    for result in first:
        [again] = llm.generate(PROMPT, SamplingParams(max_tokens=30, ignore_eos=True, seed=result.seed))
        assert again.token_ids == result.token_ids


@pytest.mark.parametrize(
    ("config", "given", "meant"),
    [
        ({}, {}, {"temperature": 0.7}),
        ({"temperature": 1.5, "top_p": None}, {}, {"temperature": 1.5}),
        ({"top_k": 3}, {}, {"top_k": 3}),
        ({"top_p": 0.3}, {}, {"top_p": 0.3}),
        ({"min_p": 0.4}, {}, {"min_p": 0.4}),
        ({"repetition_penalty": 2}, {}, {"repetition_penalty": 2}),
        ({"do_sample": False, "temperature": 1.5}, {}, {"temperature": 0}),
        ({"do_sample": False}, {"temperature": 1.5}, {"temperature": 1.5}),
        ({"temperature": 1.5}, {"temperature": 0}, {"temperature": 0}),
        ({"top_k": 3, "min_p": 0.4}, {"top_k": 0, "min_p": 0}, {}),
        ({"top_p": 7, "top_k": 3}, {}, {"top_k": 3}),
    ],
    ids=name_options,
)
def test_what_is_unset_comes_from_the_generation_config(llm, random_models, tmp_path, config, given, meant):
    folder = shutil.copytree(random_models["llama"], tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps(config))
    common = {"max_tokens": 60, "ignore_eos": True, "seed": 3}
    with LLM(folder, threads=1) as configured:
        [result] = configured.generate(PROMPT, SamplingParams(**common, **given))
    [expected] = llm.generate(PROMPT, SamplingParams(**PLAIN | {"temperature": 0.7} | common | meant))
    assert result.token_ids == expected.token_ids


@pytest.mark.parametrize("rule", [{"temperature": 0}, {}, {"top_k": 3}, {"top_k": 150}, {"top_p": 0.6}, {"min_p": 0.3}])
def test_a_mask_comes_after_the_bias_and_before_the_filters(rule):
    logits, allowed = random_logits(203), np.random.default_rng(0).random(203) < 0.3
    allowed[8:16], allowed[[20, 202]] = True, [False, True]
    sampler = new_sampler(203, bias=[(20, 1e30), (202, 2)], **rule)
    mask = np.packbits(allowed, bitorder="little").tobytes()
    picked = [sampler.pick(logits, position, scratch_for(logits), mask) for position in range(100)]
    assert picked == draw(np.where(allowed, logits + 2 * (np.arange(203) == 202), -np.inf), range(100), **rule)
    assert allowed[picked].all()
    with pytest.raises(ValueError, match="too short"):
        sampler.pick(logits, 0, scratch_for(logits), mask[:-1])
