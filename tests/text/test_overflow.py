"""Refusing a text from its beginning, against the count of all of it."""

import json
import random

import pytest

from outrider.text import Tokenizer, overflow
from outrider.text.control_tokens import ControlTokens
from outrider.text.overflow import TooManyTokens

FRAGMENTS = [" ", "\n", " \t", "a", "ab", " the", "123", "=", "e\u0301", "👋", "北京", "</s>", "<|im_end|>", "<mask>"]


@pytest.fixture(scope="module", params=["qwen", "smollm", "sentencepiece", "stripping"])
def tokenizer(request, make_checkpoint, sentencepiece_json, byte_level_json):
    if request.param == "sentencepiece":
        return Tokenizer.load(make_checkpoint({"tokenizer.json": sentencepiece_json}))
    if request.param == "stripping":
        stored = json.loads(byte_level_json)
        stored["added_tokens"][-1] |= {"content": "<mask>", "lstrip": True, "rstrip": True}
        return Tokenizer.load(make_checkpoint({"tokenizer.json": stored}))
    return Tokenizer.load(request.getfixturevalue(request.param))


@pytest.fixture
def small_scale(monkeypatch):
    """Cuts are far more frequent, and trusted far more, than in use."""
    for name, value in {"_PIECE_CHARS": 7, "_SMALL_BYTES": 0, "_UNSURE_TOKENS": 16}.items():
        monkeypatch.setattr(overflow, name, value)


def texts(count):
    rng = random.Random(0)
    for _ in range(count):
        yield "".join(rng.choice(FRAGMENTS) * rng.choice([1, 1, 2, 30, 300]) for _ in range(rng.randrange(1, 12)))
    yield "a" + " \t" * 2000 + "<mask>"


def test_a_text_that_fits_is_never_refused_and_a_refusal_is_true(tokenizer, small_scale):
    controls, num_refused = ControlTokens(tokenizer), 0
    for text in texts(60):
        for encode, subject in ((tokenizer.encode, text), (controls.encode, controls.escape(text))):
            token_ids = encode(subject)
            assert encode(subject, most_tokens=len(token_ids)) == token_ids
            try:
                assert encode(subject, most_tokens=len(token_ids) // 3) == token_ids
            except TooManyTokens as error:
                num_refused += 1
                count = error.count
            else:
                continue
            assert len(token_ids) // 3 < count < len(token_ids)
    assert num_refused > 40


@pytest.mark.parametrize("unit", ["👋", "the ", "a", "<|im_end|>", "<|im_end|>" + "👋" * 100])
def test_little_of_a_huge_chat_is_tokenized(qwen, unit):
    tokenizer = Tokenizer.load(qwen)
    controls, backend, sizes = ControlTokens(tokenizer), tokenizer._backend, []

    class Counting:
        def encode_batch_fast(self, batch, **how):
            sizes.append(len(batch[0]))
            return backend.encode_batch_fast(batch, **how)

    tokenizer._backend = Counting()
    with pytest.raises(TooManyTokens):
        controls.encode(controls.escape(unit * (2_000_000 // len(unit))), 4096)
    assert 0 < sum(sizes) < 100_000
