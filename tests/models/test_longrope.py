"""LongRoPE's choice of frequencies."""

import numpy as np
import pytest

from outrider import LLM, SamplingParams
from outrider.errors import RequestError
from tests.support.heads import write_head
from tests.support.random_model import write_random_model

PROMPT = np.random.default_rng(0).integers(200, size=250).tolist()


@pytest.fixture(scope="module")
def phi3(tmp_path_factory):
    return write_random_model(tmp_path_factory.mktemp("phi3"), "phi3", original_max_position_embeddings=256)


def test_only_a_max_context_beyond_the_original_takes_the_long_frequencies(phi3):
    def logits(**options):
        with LLM(phi3, threads=1, **options) as llm:
            return llm.logits(PROMPT[:20])

    short, long = logits(), logits(max_context=257)
    assert np.array_equal(short, logits(max_context=256))
    assert np.array_equal(short, logits(kv_tokens=1024))
    assert np.array_equal(long, logits(max_context=1024))
    assert not np.allclose(short, long, atol=0.1)
    with LLM(phi3, threads=1) as llm, pytest.raises(RequestError, match="the model allows 1024"):
        llm.logits(PROMPT * 2)


def test_no_chunk_draft_or_hit_changes_a_bit_across_the_original_context(phi3, tmp_path):
    def run(**options):
        with LLM(phi3, **{"threads": 1, "speculate": "off"} | options) as llm:
            [result] = llm.generate(PROMPT, SamplingParams(seed=0, max_tokens=20, ignore_eos=True, logprobs=0))
        return result.stats, (result.token_ids, result.logprobs)

    _, cold = run(max_context=512)
    assert len(PROMPT) < 256 < len(PROMPT) + len(cold[0])
    stats, output = run(
        max_context=512, speculate="draft", draft_model=phi3, draft_tokens=4, prefill_chunk=7, threads=2
    )
    assert (output, stats.accepted_tokens) == (cold, stats.drafted_tokens)
    head = write_head(tmp_path / "head", phi3, range(20))
    stats, output = run(max_context=512, speculate="mtp", draft_head=head, draft_tokens=2)
    assert (output, bool(stats.drafted_tokens)) == (cold, True)
    run(cache_dir=tmp_path)  # its state has the short frequencies, and must not be used below
    for max_context, cached_tokens in [(512, 0), (300, 249)]:
        stats, output = run(cache_dir=tmp_path, max_context=max_context)
        assert (output, stats.cached_tokens) == (cold, cached_tokens)
