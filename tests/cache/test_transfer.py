"""Moving a prefix's state between engines."""

import random

import numpy as np
import pytest

from outrider import LLM, OutriderError, SamplingParams
from outrider.state import GdnState, GqaKv, LayerCache
from outrider.state.frames import frame, unframe
from tests.support import TINY
from tests.support.random_model import rows_run_again
from tests.support.stepping import assert_nothing_is_held, output_of

PARAMS = SamplingParams(seed=0, max_tokens=20, ignore_eos=True, logprobs=2)
PROMPT = random.Random(0).choices(range(200), k=70)
OPTIONS = {"threads": 1, "memory": "1GiB"}


@pytest.mark.parametrize(("first", "second"), [("auto", "auto"), ("auto", "off"), ("off", "auto")])
@pytest.mark.parametrize("formats", [{}, {"kv_cache_dtype": "q8", "ssm_h_storage": "bf16"}])
def test_an_imported_prefix_is_a_hit_with_the_same_output(random_model, first, second, formats):
    prompts = [PROMPT, [*PROMPT, 5, 6]]
    with LLM(random_model, **OPTIONS, **formats, speculate=first) as source:
        blob = source.export_prefix(PROMPT)
        expected = source.generate(prompts, PARAMS)
        assert source.export_prefix(PROMPT) == blob
    with LLM(random_model, **OPTIONS, **formats, speculate=second) as llm:
        assert [llm.import_prefix(blob) for _ in range(2)] == [69, 69]
        results = llm.generate(prompts, PARAMS)
        assert_nothing_is_held(llm._service.engine)
    assert list(map(output_of, results)) == list(map(output_of, expected))
    assert [result.stats.cached_tokens for result in results] == [
        69 - rows_run_again(random_model) * (second == "auto")
    ] * 2


def test_an_import_goes_to_the_salt_that_it_is_given(random_models):
    with LLM(random_models["qwen35"], **OPTIONS) as llm:
        llm.import_prefix(llm.export_prefix(PROMPT, cache_salt="a"), cache_salt="b")
        results = [llm.generate(PROMPT, SamplingParams(max_tokens=1, cache_salt=salt))[0] for salt in "bc"]
    assert [result.stats.cached_tokens for result in results] == [69, 0]


def test_a_blob_has_nothing_of_other_requests(random_models):
    with LLM(random_models["qwen35_moe"], **OPTIONS, max_context=256, max_seqs=2) as llm:
        first = llm.export_prefix(PROMPT, cache_salt="a")
        # One whose state the cache has already gives its blocks back, full.
        others = SamplingParams(seed=0, max_tokens=70, ignore_eos=True, cache_salt="b")
        for salt in "cd":
            llm.generate([list(range(100, 200))] * 2, others)
            assert llm.export_prefix(PROMPT, cache_salt=salt) == first


def test_the_layers_are_those_of_transformers_cache():
    import torch

    from tests.support import oracle_torch

    with LLM(TINY, **OPTIONS, weights="f32", kv_cache_dtype="f32") as llm:
        _, (_, target, _) = unframe(llm.export_prefix(PROMPT), b"PRFX")
    kv, *states = (LayerCache.from_bytes(section) for section in unframe(target, b"PART")[1][1:])
    with torch.no_grad():
        *recurrent, attention = oracle_torch.load_model(TINY)(torch.tensor([PROMPT[:-1]])).past_key_values.layers
    assert [type(layer) for layer in (kv, *states)] == [GqaKv, GdnState, GdnState, GdnState]
    pairs = [(kv.k, attention.keys[0].transpose(0, 1)), (kv.v, attention.values[0].transpose(0, 1))]
    for ours, theirs in zip(states, recurrent, strict=True):
        pairs += [(ours.recurrent, theirs.recurrent_states[0][0]), (ours.conv, theirs.conv_states[0][0].T[-3:])]
    for ours, theirs in pairs:
        np.testing.assert_allclose(ours, theirs.numpy(), atol=1e-3)


def test_a_bad_blob_is_refused_and_leaves_nothing(random_models):
    with LLM(random_models["llama"], **OPTIONS) as other:
        foreign = other.export_prefix(PROMPT)
    with LLM(random_models["qwen35"], **OPTIONS, cache_memory="1M") as llm:
        blob = llm.export_prefix(PROMPT, cache_salt="elsewhere")
        _, (tokens, target, head) = unframe(blob, b"PRFX")
        layers = unframe(target, b"PART")[1]
        for bad, cause in [
            (foreign, "another model"),
            (blob[:-1], "checksum"),
            ("text", "not str"),
            (layers[1], "holds 'GQA '"),
            (frame(b"PRFX", [tokens[4:], target, head]), "shapes"),
            (frame(b"PRFX", [tokens, frame(b"PART", layers[:-1])]), "shapes"),
            (frame(b"PRFX", [b"", target]), "no tokens"),
            (frame(b"PRFX", [bytes(1 << 20), target]), "Raise cache_memory"),
        ]:
            with pytest.raises(OutriderError, match=cause):
                llm.import_prefix(bad)
            assert_nothing_is_held(llm._service.engine)
        assert llm.generate(PROMPT, PARAMS)[0].stats.cached_tokens == 0


@pytest.mark.parametrize(
    ("options", "prefix", "cause"),
    [
        ({"prefix_cache": False}, PROMPT, "is off"),
        ({"cache_memory": "30K"}, PROMPT, "Raise cache_memory"),
        ({}, [1], "2 tokens"),
    ],
)
def test_what_cannot_be_exported(random_models, options, prefix, cause):
    with LLM(random_models["qwen35"], **OPTIONS, **options) as llm, pytest.raises(OutriderError, match=cause):
        llm.export_prefix(prefix)
