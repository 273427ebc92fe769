"""`echo` and `prompt_logprobs` on /v1/completions."""

import tracemalloc

import pytest

from outrider import OutriderError, SamplingParams
from outrider.checkpoints import Vocabulary
from outrider.server.defaults import Defaults
from outrider.server.protocols.completions import CompletionEncoder, CompletionRequest
from outrider.server.protocols.encoding import encode_in_parts
from outrider.service.echo import spell_prompt
from outrider.text import Tokenizer
from outrider.text.tokenizer_vocabulary import build_backend
from tests.server.running import events, serving

PROMPT = "Grüße 👋 import os\n"
LISTS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


def complete(server, **body):
    response = server.http.post("/v1/completions", json={"prompt": PROMPT, "temperature": 0} | body)
    assert response.status_code == 200, response.text
    return events(response) if body.get("stream") else response.json()


def test_the_prompt_comes_first_with_its_logprobs(server, library):
    expected = library(PROMPT, SamplingParams(temperature=0, max_tokens=5, logprobs=2, prompt_logprobs=2))
    [choice] = complete(server, echo=True, logprobs=2, max_tokens=5)["choices"]
    tokens, logprobs, tops, offsets = (choice["logprobs"][name] for name in LISTS)
    assert choice["text"] == PROMPT + expected.text
    assert logprobs == expected.prompt_logprobs + expected.logprobs
    assert tops[0] is None
    rivals = expected.prompt_top_logprobs[1:] + expected.top_logprobs
    assert [list(top.values()) for top in tops[1:]] == [[logprob for _, logprob in top] for top in rivals]
    whole = [(token, at) for token, at in zip(tokens, offsets, strict=True) if not token.startswith("bytes:")]
    assert 5 < len(whole) < len(tokens)
    assert all(choice["text"].startswith(token, at) for token, at in whole)


def test_lists_of_token_ids_as_the_harness_sends_them(server, service):
    prompts = [service.raw_token_ids(PROMPT + ending) for ending in ("import sys", "x", "def f():")]
    answer = complete(server, prompt=prompts, echo=True, logprobs=1, max_tokens=1, seed=1234)
    for prompt, choice in zip(prompts, answer["choices"], strict=True):
        [alone] = complete(server, prompt=prompt, echo=True, logprobs=1, max_tokens=1, cache_salt="alone")["choices"]
        assert (choice["text"], choice["logprobs"]) == (alone["text"], alone["logprobs"])
        assert choice["text"].startswith(PROMPT)
        assert len(choice["logprobs"]["token_logprobs"]) == len(prompt) + 1


@pytest.mark.parametrize("max_tokens", [0, 6])
def test_a_stream_adds_up_to_the_whole(server, max_tokens):
    body = {"echo": True, "logprobs": 1, "prompt_logprobs": 3, "max_tokens": max_tokens, "n": 2}
    chunks = [chunk["choices"][0] for chunk in complete(server, **body, stream=True)[:-1]]
    for whole in complete(server, **body)["choices"]:
        own = [chunk for chunk in chunks if chunk["index"] == whole["index"] and chunk["logprobs"]]
        assert "".join(chunk["text"] for chunk in own) == whole["text"]
        assert {name: [item for chunk in own for item in chunk["logprobs"][name]] for name in LISTS} == whole[
            "logprobs"
        ]
        assert [chunk["prompt_logprobs"] for chunk in own if "prompt_logprobs" in chunk] == [whole["prompt_logprobs"]]
        assert {len(top) for top in whole["logprobs"]["top_logprobs"][1:]} == {1}


def test_no_output_even_where_the_server_caps_it(service):
    with serving(service, params=SamplingParams(max_tokens=3)) as server:
        answer = complete(server, echo=True, max_tokens=0)
    [choice] = answer["choices"]
    assert (choice["text"], choice["logprobs"], choice["finish_reason"]) == (PROMPT, None, "length")
    assert answer["usage"]["completion_tokens"] == 0


def test_prompt_logprobs_have_vllms_shape(server, service, library):
    expected = library(PROMPT, SamplingParams(max_tokens=0, prompt_logprobs=2))
    [choice] = complete(server, prompt_logprobs=2, max_tokens=0)["choices"]
    assert (choice["text"], choice["logprobs"], choice["prompt_logprobs"][0]) == ("", None, None)
    for at, token in list(enumerate(service.raw_token_ids(PROMPT)))[1:]:
        entries = {int(key): (each["logprob"], each["rank"]) for key, each in choice["prompt_logprobs"][at].items()}
        ranked = {rival: (logprob, rank) for rank, (rival, logprob) in enumerate(expected.prompt_top_logprobs[at], 1)}
        assert entries == {token: (expected.prompt_logprobs[at], None)} | ranked


def test_what_a_tokenizer_adds_to_a_text_has_no_width():
    ids = {piece: index for index, piece in enumerate(["<s>", "▁", "a", "b", "▁a", "▁b"])}
    vocabulary = Vocabulary(ids, {"<s>": True}, None, scores=[0.0] * 6, bos_id=0, add_bos=True, add_space=True)
    tokenizer = Tokenizer(build_backend(vocabulary, "m"))
    for text, offsets in (("a b", [0, 0, 1]), (None, [0, 3, 5])):
        echo = spell_prompt(tokenizer, text, tokenizer.encode("a b"), [])
        assert (echo.text, [token.offset for token in echo.tokens]) == (text or "<s> a b", offsets)


def test_an_answer_that_would_take_gigabytes_is_refused(server):
    response = server.http.post("/v1/completions", json={"prompt": [5] * 2000, "n": 128, "prompt_logprobs": 20})
    assert "over 4,194,304 entries" in response.json()["error"]["message"]


def test_an_answer_takes_little_more_memory_than_its_bytes(service):
    body = CompletionRequest(prompt=list(range(5, 205)), n=4, echo=True, logprobs=20, prompt_logprobs=20, max_tokens=0)
    generations, encoder = service.submit(body.translate()), CompletionEncoder(body, "m")
    for generation in generations:
        generation.result()
    tracemalloc.start()
    for generation in generations:
        encoder.add(generation.take())
    data = encode_in_parts(encoder.whole())
    _, most_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert data.count(b'"rank"') >= 4 * 199 * 20
    assert most_bytes < 2 * len(data)


def test_it_is_no_default_of_a_server():
    with pytest.raises(OutriderError, match="prompt_logprobs must be asked for by each request"):
        Defaults({}, SamplingParams(prompt_logprobs=0))
