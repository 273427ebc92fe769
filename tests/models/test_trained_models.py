"""Trained checkpoints against transformers, from text to text."""

import numpy as np
import pytest
from transformers import AutoTokenizer

from outrider import LLM, SamplingParams
from tests.support import SMOLLM, TINY, oracle_torch
from tests.support.oracle import NUM_TOKENS

QUESTIONS = {SMOLLM: "Why is the sky blue?", TINY: "Count to 7."}


@pytest.fixture(scope="module", params=list(QUESTIONS), ids=["smollm2", "qwen35-tiny"])
def model(request):
    return request.param


@pytest.fixture(scope="module")
def theirs(model):
    return oracle_torch.load_model(model)


@pytest.fixture(scope="module")
def ours(model):
    with LLM(model, weights="f32", kv_cache_dtype="f32", max_context=NUM_TOKENS, max_seqs=1) as llm:
        yield llm


def test_logits_match_transformers(ours, theirs, prose):
    tokens = ours.tokenize(prose)[:NUM_TOKENS]
    assert len(tokens) > 1000
    assert np.abs(ours.logits(tokens) - oracle_torch.logits(theirs, tokens)).max() < 1e-3


def test_greedy_chat_matches_transformers(model, ours, theirs):
    messages = [{"role": "user", "content": QUESTIONS[model]}]
    tokenizer = AutoTokenizer.from_pretrained(model)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    output = theirs.generate(**prompt, do_sample=False, max_new_tokens=48, eos_token_id=tokenizer.eos_token_id)
    expected = output[0, prompt["input_ids"].shape[1] :].tolist()
    assert len(expected) > 16
    result = ours.chat(messages, SamplingParams(temperature=0, max_tokens=48))
    assert result.token_ids == expected
    reasoning, _, text = tokenizer.decode(expected).removesuffix(tokenizer.eos_token).rpartition("\n</think>\n\n")
    assert (result.reasoning, result.text) == (reasoning, text)
