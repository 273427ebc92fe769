"""The GPU's picks and logprobs are those of the CPU's sampler under universal arithmetic, to the bit."""

import math

import numpy as np
import pytest

from outrider import SamplingParams
from outrider.backends import ExtraTokens, Guess, Sample, Shortlist
from outrider.backends.cuda import transfer
from outrider.backends.cuda.builder import Builder
from outrider.backends.cuda.sampling import Sampling
from outrider.backends.cuda.step import Bucket
from outrider.backends.host_sampling import HostSampledModel
from outrider.backends.native._native import SAMPLER_BYTES_PER_TOKEN
from outrider.backends.native.memory import NativeMemory
from tests.support.twins import drivers, native_device

VOCAB, TOKENS, ROWS = 5200, 5123, 8  # the last of six runs is short, and the logits have padding
PROMPT = [*range(0, 6000, 7), 3, 3]
RULES = {
    "temperature": [0, 1e-40, 0.3, 1, 1, 2.5, 1e6],
    "top_k": [0, 0, 0, 1, 3, 5, 40, 3000, TOKENS],
    "top_p": [1, 1, 1e-9, 0.3, 0.9, 0.999999],
    "min_p": [0, 0, 0, 1e-4, 0.2, 1],
    "presence_penalty": [0, 0, 1.5],
    "frequency_penalty": [0, 0, -0.7],
    "repetition_penalty": [1, 1, 1.3, 1e-40],
    "logit_bias": [None, None, {7: 9, 8: -math.inf, 5100: 11.5, 5150: 100}],
}


class Cpu(HostSampledModel):
    """Only what follows a model's logits."""

    weight_bytes = None

    def __init__(self, vocab=VOCAB):
        self._device, self._memory, self._sampling_seconds = native_device(), NativeMemory(), 0
        self._scratch = np.zeros(SAMPLER_BYTES_PER_TOKEN * vocab, np.uint8)

    def picks(self, requests, logits):
        starts = np.cumsum([0, *(1 + len(wanted.drafts) for wanted, _ in requests)])
        pairs = zip(requests, starts, strict=False)
        return [self._sample(wanted, iter(logits[start:]), position) for (wanted, position), start in pairs]

    def guesses(self, requests, logits, hidden, links):
        chains = []
        for (wanted, position), row, state in zip(requests, logits, hidden, strict=False):
            chains.append(chain := [])
            for link in range(links):
                earlier = [*wanted.earlier, *(pick.token for pick in chain)]
                chain += self._guess(wanted._replace(earlier=earlier), row, position + link, state)
        return chains


class Gpu:
    def __init__(self, driver, vocab=VOCAB):
        self.driver, self.sampling = driver, Sampling(driver, vocab, ROWS)
        self.new_sampler = self.sampling.new_sampler

    def graph(self, add, *arrays):
        builder = Builder(Bucket(ROWS, 1), 0, None, None, None)
        add(builder, *arrays)
        return self.driver.capture(builder.launches)

    def picks(self, requests, logits):
        logits = transfer.upload(self.driver, logits)
        graph = self.graph(self.sampling.add_picks, logits)
        self.sampling.write_picks(requests)
        graph()
        return self.sampling.read_picks(logits)

    def guesses(self, requests, logits, hidden, links):
        def on_device(extra):
            return extra and extra._replace(rows=transfer.upload(self.driver, extra.rows))

        requests = [(wanted._replace(extra=on_device(wanted.extra)), position) for wanted, position in requests]
        arrays = [transfer.upload(self.driver, array) for array in (logits, hidden)]
        graph = self.graph(self.sampling.add_guesses, *arrays)
        self.sampling.write_guesses(requests, logits.shape[1])
        for _ in range(links):
            graph()
        return self.sampling.read_guesses()


def agreed(work, vocab=VOCAB):
    """What `work` gives on the CPU. Each GPU must give the same, with NaN equal to NaN."""
    expected = work(Cpu(vocab))
    for driver in drivers():
        assert repr(work(Gpu(driver, vocab))) == repr(expected)
    return expected


def draw_params(rng):
    rule = {name: values[rng.integers(len(values))] for name, values in RULES.items()}
    return SamplingParams(seed=int(rng.integers(-(2**63), 2**63)), **rule)


def draw_logits(rng, width=VOCAB):
    """Flat and peaked rows, and every other one full of ties."""
    logits = rng.standard_normal((ROWS, width), np.float32) * rng.choice(np.float32([0.1, 1, 3, 8]), (ROWS, 1))
    logits[::2] = np.round(logits[::2])
    return logits


def mask_of(allowed):
    return np.packbits(allowed, bitorder="little").tobytes()


def tokens_of(picks):
    return [[pick.token for pick in own] for own in picks]


@pytest.mark.parametrize("seed", range(16))
def test_any_rule_mask_and_logprobs(seed):
    def work(side):
        rng = np.random.default_rng(seed)
        samplers, picks = [side.new_sampler(draw_params(rng), PROMPT, TOKENS) for _ in range(ROWS)], []
        logits = draw_logits(rng)
        for position in (5, 2**31 - 2):  # on the same logits, so that the first token's penalty tells
            masks = [iter([mask_of(rng.random(TOKENS) < share)]) for share in (0.5, 0.003)] + [iter([None])]
            masks += [None] * (ROWS - len(masks))
            logprobs = rng.permutation([0, 2, 20] + [None] * (ROWS - 3))
            requests = [
                (Sample(sampler, (), *rest), position) for sampler, *rest in zip(samplers, masks, logprobs, strict=True)
            ]
            picks += side.picks(requests, logits)
        return picks

    assert all(agreed(work))


@pytest.mark.parametrize("top_k", [0, 4, 60])
@pytest.mark.parametrize("top_p", [1, 0.7])
@pytest.mark.parametrize("min_p", [0, 0.5])
def test_each_set_of_filters_on_logits_where_each_matters(top_k, top_p, min_p):
    logits = 2 * np.random.default_rng(0).standard_normal((ROWS, VOCAB), np.float32)
    params = SamplingParams(temperature=1.2, top_k=top_k, top_p=top_p, min_p=min_p, seed=0)

    def work(side):
        return side.picks([(Sample(side.new_sampler(params, (), TOKENS)), row) for row in range(ROWS)], logits)

    assert tokens_of(agreed(work)) != logits[:, :TOKENS].argmax(1, keepdims=True).tolist()


@pytest.mark.parametrize(
    "rule",
    [{"top_k": 3}, {"top_p": 0.75}, {"top_k": 4, "top_p": 0.75}, {"top_k": 5, "top_p": 0.6, "min_p": 1}],
    ids=str,
)
def test_a_filter_that_ends_exactly_among_ties_keeps_the_lowest_ids(rule):
    logits, tied = np.full((ROWS, VOCAB), -200, np.float32), [9, 1023, 1024, 5122]
    logits[:, tied] = -0.0, 0, 0, -0.0

    def work(side):
        sampler = side.new_sampler(SamplingParams(temperature=1, seed=0, **rule), (), TOKENS)
        return [side.picks([(Sample(sampler), first + row) for row in range(ROWS)], logits) for first in (0, 8, 16)]

    assert {token for picks in agreed(work) for [token] in tokens_of(picks)} == set(tied[:3])


@pytest.mark.parametrize("is_masked", [False, True])
def test_a_verify_ends_at_the_first_wrong_draft_and_draws_no_mask_beyond_it(is_masked):
    logits = np.zeros((ROWS, VOCAB), np.float32)
    logits[:, 10:14] = 4, 3, 2, 1

    def work(side):
        params, drawn = SamplingParams(temperature=0, frequency_penalty=1.6, seed=0), []
        first, second = (side.new_sampler(params, (), TOKENS) for _ in range(2))

        def masks():
            while True:
                drawn.append(mask_of(np.arange(TOKENS) != 0))
                yield drawn[-1]

        wanted = Sample(first, [10, 11, 13, 12], masks() if is_masked else None, 1), Sample(second, [10, 11])
        picks = side.picks([(each, 0) for each in wanted], logits)
        return picks + side.picks([(Sample(first), 3)], logits), len(drawn)

    picks, num_masks = agreed(work)
    assert (tokens_of(picks), num_masks) == ([[10, 11, 10], [10, 11, 10], [12]], 3 * is_masked)


def test_picks_end_where_the_masks_do_or_no_token_can_be_picked():
    logits = draw_logits(np.random.default_rng(0))
    logits[0, 4000], logits[1, 17], logits[2], logits[3, 4000], logits[4, TOKENS] = (
        np.nan,
        np.inf,
        -np.inf,
        *[np.nan] * 2,
    )
    only_17 = mask_of(np.arange(TOKENS) == 17)

    def work(side):
        sampler = side.new_sampler(SamplingParams(temperature=1, top_p=0.9, seed=0), (), TOKENS)
        masks = [None, None, None, iter([only_17]), None, iter([bytes(len(only_17))])]
        wanted = [*(Sample(sampler, (), each, 2) for each in masks), Sample(sampler, [17], iter([only_17]))]
        return side.picks([(each, 0) for each in wanted], logits)

    assert [len(own) for own in agreed(work)] == [0, 0, 0, 1, 1, 0, 1]


def test_logprobs_of_the_whole_vocabulary():
    logits = draw_logits(np.random.default_rng(0))
    logits[0, ::3] = -np.inf

    def work(side):
        sampler = side.new_sampler(SamplingParams(seed=0), (), TOKENS)
        return side.picks([(Sample(sampler, logprobs=2**31 - 1), 0)], logits)

    assert len(agreed(work)[0][0].logprobs.top) == TOKENS


def test_biases_that_fit_only_in_turns():
    vocab, rng = 9000, np.random.default_rng(0)
    logits, bias = draw_logits(rng, vocab), dict(enumerate(rng.uniform(-50, 50, vocab).tolist()))
    params = SamplingParams(temperature=1, seed=0, logit_bias=bias)

    def work(side):
        sampler = side.new_sampler(params, (), vocab)
        return side.picks([(Sample(sampler), row) for row in range(ROWS)], logits)

    assert all(agreed(work, vocab))


@pytest.mark.parametrize("seed", range(6))
def test_a_chain_of_guesses(seed):
    """Rare tokens' rows and the hidden states are small integers, so their sums are exact in any order."""

    def work(side):
        rng = np.random.default_rng(seed)
        logits, hidden = draw_logits(rng, 2048), rng.integers(-2, 3, (ROWS, 72)).astype(np.float32)
        logits[5, 100] = np.nan
        ids = np.arange(0, 4080, 2, np.int32) if seed % 2 else None
        requests = []
        for count in (0, 1, 30, 600, 0, 9):
            rows = (rng.integers(-2, 3, (count, 72)).astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
            extra = ExtraTokens(rng.permutation(np.arange(4100, TOKENS, dtype=np.int32))[:count], rows, 0.25)
            sampler, earlier = side.new_sampler(draw_params(rng), PROMPT, TOKENS), [int(logits[0].argmax())] * seed
            requests.append((Guess(sampler, earlier, ids, extra if count else None), 40))
        chains = side.guesses(requests, logits, hidden, links=3)
        if isinstance(side, Gpu):
            latest = transfer.download(side.driver, side.sampling.tokens)[:6].tolist()
            assert latest == [chain[-1].token if chain else 0 for chain in chains]
        return [[(pick.token, np.float32(pick.confidence)) for pick in chain] for chain in chains]

    assert [len(chain) for chain in agreed(work)] == [3, 3, 3, 3, 3, 0]


def test_guesses_among_shortlists_and_further_on():
    logits = np.random.default_rng(0).standard_normal((ROWS, 400), np.float32)
    hidden, ids = np.zeros((ROWS, 8), np.float32), np.arange(0, 600, 3, np.int32)
    cpu, gpu = Cpu(), Gpu(drivers()[0])

    def guesses(side):
        samplers = (side.new_sampler(SamplingParams(temperature=3, seed=row), (), TOKENS) for row in range(ROWS))
        return [Guess(each, [5] * row, ids, None, Shortlist(9, 8), row) for row, each in enumerate(samplers)]

    expected = [cpu._guess(each, logits[row], 40 + row, hidden[row]) for row, each in enumerate(guesses(cpu))]
    on_device = (transfer.upload(gpu.driver, each) for each in (logits, hidden))
    found = gpu.sampling.guess_among_shortlists([(each, 40) for each in guesses(gpu)], *on_device)
    assert [(pick.token, pick.confidence) for [pick] in found] == [
        (pick.token, pytest.approx(pick.confidence)) for [pick] in expected
    ]


def test_a_rare_tokens_logit_is_capped():
    logits, hidden = np.zeros((ROWS, 8), np.float32), np.full((ROWS, 40), 0.25, np.float32)
    extra = ExtraTokens(np.int32([77]), np.full((1, 40), 0x3F80, np.uint16), gain=0.5, cap=4)
    gpu, weight = Gpu(drivers()[0]), math.exp(4 * math.tanh(5 / 4))
    sampler = gpu.new_sampler(SamplingParams(temperature=0, seed=0), (), TOKENS)
    [[pick]] = gpu.guesses([(Guess(sampler, (), None, extra), 0)], logits, hidden, links=1)
    assert (pick.token, pick.confidence) == (77, pytest.approx(weight / (weight + 8)))


def test_a_short_mask_is_refused():
    gpu = Gpu(drivers()[0])
    wanted = Sample(gpu.new_sampler(SamplingParams(seed=0), (), TOKENS), masks=iter([bytes(TOKENS // 8)]))
    with pytest.raises(ValueError, match="mask is too short"):
        gpu.picks([(wanted, 0)], draw_logits(np.random.default_rng(0)))
