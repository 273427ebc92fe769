import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import chisquare

from outrider import LLM, OutriderError
from outrider.speculation import SimpleDraftModel, SimpleTargetModel, SpeculativeDecoder, classic
from tests.support import TINY

TARGET = np.array([[0.6, 0.3, 0.1], [0.1, 0.2, 0.7], [0.3, 0.4, 0.3]])  # by the token before
DRAFT = np.array([[0.2, 0.3, 0.5], [0.6, 0.4, 0.0], [0.3, 0.1, 0.6]])


class Markov:
    def __init__(self, table):
        self.table = table

    def draft_distribution(self, prefix, draft_tokens):
        return list(enumerate(self.table[[*prefix, *draft_tokens][-1]]))

    def verify_batch(self, prefix, draft_tokens):
        return [self.draft_distribution(prefix, draft_tokens[:end]) for end in range(len(draft_tokens) + 1)]


def p_value_of_whole_outputs(depth):
    decoder = SpeculativeDecoder(Markov(DRAFT), Markov(TARGET), draft_tokens=depth, seed=depth)
    counts = np.zeros((3, 3, 3))
    for _ in range(6000):
        counts[tuple(decoder.generate([0], max_tokens=3))] += 1
    assert 0.2 < decoder.stats.acceptance_rate < 0.8
    return chisquare(counts.ravel(), 6000 * np.einsum("a,ab,bc->abc", TARGET[0], TARGET, TARGET).ravel()).pvalue


@pytest.mark.parametrize("depth", [1, 4])
def test_the_output_follows_the_target(depth):
    assert p_value_of_whole_outputs(depth) > 0.001


def test_without_the_residual_it_does_not(monkeypatch):
    monkeypatch.setattr(classic, "_residual", lambda p, q: p)
    assert p_value_of_whole_outputs(4) < 1e-9


def test_a_simple_target_repeats_its_last_distribution():
    first, last = [(1, 0.7), (2, 0.3)], [(3, 1.0)]
    target = SimpleTargetModel(distributions=[first, last])
    assert target.verify_batch([9, 9], []) == [first]
    assert target.verify_batch([], [5, 6, 7]) == [first, last, last, last]


@pytest.mark.parametrize(("drafted", "accepted", "rounds"), [(1, 80, 20), (2, 0, 100)])
def test_statistics(drafted, accepted, rounds):
    decoder = SpeculativeDecoder(SimpleDraftModel([[(drafted, 1.0)]]), SimpleTargetModel([[(1, 1.0)]]), 4, seed=0)
    assert decoder.generate([], max_tokens=100) == [1] * 100
    assert (decoder.stats.accepted_tokens, decoder.stats.rounds, decoder.stats.generated_tokens) == (
        accepted,
        rounds,
        100,
    )


@pytest.mark.parametrize("bad", [[], [[]], [[(1, -0.5)]], [[(1, float("nan"))]], [[("a", 1)]], [(1, 0.5)], None])
def test_a_bad_distribution(bad):
    with pytest.raises(OutriderError, match="istribution"):
        SimpleTargetModel(bad)


@pytest.mark.parametrize("prefix", [None, 3, "text", [1.5], iter([1])])
def test_a_bad_prefix(prefix):
    decoder = SpeculativeDecoder(SimpleDraftModel([[(1, 1)]]), SimpleTargetModel([[(1, 1)]]))
    with pytest.raises(OutriderError, match="prefix must be a list of token ids"):
        decoder.generate(prefix, max_tokens=2)


def test_an_llm_serves_as_either_model():
    with LLM(TINY, threads=1, max_context=64) as llm:
        prefix = llm.tokenize("import os\n")
        distributions = llm.verify_batch(prefix, [40, 41])
        logits = llm.logits([*prefix, 40, 41])[-3:, : len(distributions[0])]
        np.testing.assert_allclose(np.array(distributions)[..., 1], softmax(logits.astype(float), axis=1), atol=1e-7)
        decoder = SpeculativeDecoder(llm, llm, seed=0)
        assert len(decoder.generate(prefix, max_tokens=11)) == 11
        assert decoder.stats.acceptance_rate == 1
