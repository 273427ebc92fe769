"""What a grammar accepts, and whether it is too costly, depends on its own request alone."""

import random
from dataclasses import replace
from itertools import count

import pytest

from outrider import SamplingParams
from outrider.errors import RequestError
from outrider.service import GenerationRequest
from outrider.speculation import Proposer
from outrider.text import matcher
from tests.support import TINY
from tests.support.stepping import open_service, prepare

PROMPT = "class Error(Exception):\n"
LINES, WORDS = "(.{1,80}\n?){1,40}", "(.{1,30} ?){1,40}"  # each is too costly after some 10 to 30 tokens
DEMANDS = [{"regex": LINES}, {"regex": WORDS}, {"json_schema": {"properties": {"name": {"maxLength": 9}}}}]
REQUESTS = [
    SamplingParams(**demand, seed=seed, temperature=0.8, max_tokens=length)
    for demand in DEMANDS
    for seed in range(3)
    for length in (4, 12, 30)
]
_salts = map(str, count())


class Noise(Proposer):
    """Drafts tokens that the grammar may allow, but the model will hardly pick."""

    def __init__(self):
        self.random = random.Random(0)

    def propose(self, drafts):
        for draft in drafts:
            for _ in range(8):
                draft.add(self.random.randrange(300, 2000))


@pytest.fixture(scope="module")
def plain():
    with open_service(TINY, max_context=128, speculate="off") as service:
        yield service


@pytest.fixture(scope="module")
def noisy():
    with open_service(TINY, max_context=128, speculate=Noise(), draft_tokens=8) as service:
        yield service


def outcome(generation):
    """The tokens, up to the failure if there is one, and its message."""
    tokens = []
    try:
        for delta in generation.deltas():
            tokens += delta.token_ids
    except RequestError as error:
        return tokens, str(error)
    return tokens, None


def together(service, each_params):
    generations = [prepare(service, PROMPT, params, streams=True) for params in each_params]
    service.start(generations)
    return [outcome(generation) for generation in generations]


def alone(service, params):
    return together(service, [replace(params, cache_salt=next(_salts))])[0]


@pytest.fixture(scope="module")
def expected(plain):
    outcomes = [alone(plain, params) for params in REQUESTS]
    assert 3 < sum(error is not None for _, error in outcomes) < len(outcomes) / 2
    return outcomes


@pytest.mark.parametrize("seed", range(4))
def test_any_order_of_requests_gives_each_the_result_that_it_has_alone(plain, noisy, expected, monkeypatch, seed):
    monkeypatch.setattr(matcher, "_QUICK_SECONDS", seed // 2 * 1000)  # on which thread they compile
    rng, salt = random.Random(seed), next(_salts)
    order = rng.sample(range(len(REQUESTS)), len(REQUESTS))
    while order:
        batch = [order.pop() for _ in range(rng.randint(1, min(6, len(order))))]
        found = together((plain, noisy)[seed % 2], [replace(REQUESTS[index], cache_salt=salt) for index in batch])
        assert found == [expected[index] for index in batch]


def test_rejected_drafts_spend_none_of_a_grammars_budget(noisy, expected):
    assert [alone(noisy, params) for params in REQUESTS] == expected


def test_each_choice_has_the_result_of_its_seed(plain):
    params = SamplingParams(regex=LINES, seed=0, temperature=0.8, max_tokens=16)
    choices = plain.submit(GenerationRequest([PROMPT], params, streams=True, n=6))
    assert list(map(outcome, choices)) == [alone(plain, replace(params, seed=seed)) for seed in range(6)]


def test_a_request_passes_after_another_has_exhausted_the_same_grammar(plain):
    [(_, error)] = together(plain, [SamplingParams(regex=LINES, max_tokens=60, temperature=0.8, seed=0)])
    assert "too costly" in error
    [after] = plain.submit(GenerationRequest(["import os\n"], SamplingParams(regex=LINES, max_tokens=4, temperature=0)))
    assert len(after.result().token_ids) == 4


def test_drafts_are_checked_again_after_a_request_has_worn_out_the_scout(plain):
    grammar = plain.prompts.grammars.compile(SamplingParams(regex=WORDS, cache_salt=next(_salts)))
    encode, worn = plain.prompts.tokenizer.encode, grammar.matcher()
    refused = encode("\n")
    assert worn.count_allowed(refused) == 0
    for token in encode("a b c d e f g h " * 40):
        worn.advance(token)
    assert (worn.count_allowed(refused), grammar.matcher().count_allowed(refused)) == (1, 0)


def test_a_batch_waits_for_one_compilation_of_a_quick_grammar_for_each_salt(plain, monkeypatch):
    compiled, original = [], matcher.Grammar.compile
    monkeypatch.setattr(matcher.Grammar, "compile", lambda grammar: compiled.append(grammar) or original(grammar))
    monkeypatch.setattr(matcher, "_QUICK_SECONDS", 1000)
    for salt in ("one", "one", "two"):
        plain.prepare(GenerationRequest([PROMPT] * 3, SamplingParams(regex="[a-z]{5}!", cache_salt=salt), n=128))
    assert len(compiled) == 2


def test_a_long_batch_holds_few_compilations_of_a_slow_grammar(plain, monkeypatch):
    compiled, original = [], matcher.Grammar.compile
    monkeypatch.setattr(matcher.Grammar, "compile", lambda grammar: compiled.append(grammar) or original(grammar))
    monkeypatch.setattr(matcher, "_QUICK_SECONDS", 0)
    plain.prepare(GenerationRequest([PROMPT] * 4, SamplingParams(regex="[a-z]{5}!", cache_salt=next(_salts)), n=128))
    assert len(compiled) == 1 + 256
