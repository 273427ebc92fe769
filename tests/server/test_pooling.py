"""/v1/embeddings and /v1/rerank, on published models. scripts/check-agents runs other people's clients."""

import asyncio
import gzip
import hashlib
import inspect
import json
import socket
from importlib import resources

import httpx2
import numpy as np
import pytest
from tiktoken_ext import openai_public

from outrider.loading import Progress
from outrider.options import EngineOptions
from outrider.server import cl100k_base
from outrider.server.client import EmbedRequest, UnavailableError
from outrider.server.pooling_worker import open_worker
from outrider.service import open_service
from tests.server.running import held, serving, user, wait_until

TEXTS = ["hello world", "Zürich liegt am See. 你好", ""]
LONG = "word " * 600
QUERY = "How many people live in Berlin?"
DOCUMENTS = ["Bananas are yellow.", "Berlin has 3.5 million inhabitants.", "Berlin has many museums."]


def loaded(name):
    return open_service(name, EngineOptions(threads=1), Progress(False))


@pytest.fixture(scope="module")
def embedder():
    with loaded("sentence-transformers/all-MiniLM-L6-v2") as service:
        yield service


@pytest.fixture(scope="module")
def reranker():
    with loaded("cross-encoder/ms-marco-MiniLM-L6-v2") as service:
        yield service


@pytest.fixture(scope="module")
def embedding(embedder):
    with serving(embedder) as server:
        yield server


@pytest.fixture(scope="module")
def reranking(reranker):
    with serving(reranker) as server:
        yield server


def embed(server, texts, **fields):
    return server.http.post("/v1/embeddings", json={"input": texts, **fields})


def vectors(response):
    return np.array([item["embedding"] for item in response.raise_for_status().json()["data"]], np.float32)


def refusal(response):
    assert response.status_code == 400
    return response.json()["error"]["message"]


@pytest.mark.parametrize("dimensions", [None, 32])
def test_both_encodings_have_the_library_s_bits(embedding, embedder, dimensions):
    expected = embedder.embed(TEXTS, dimensions=dimensions)
    client = embedding.openai.with_options()
    client._strict_response_validation = False  # its types say floats, though it asks for base64 by default
    for how in ({}, {"encoding_format": "float"}):
        answer = client.embeddings.create(model="any", input=TEXTS, dimensions=dimensions, **how)
        assert np.array_equal(np.array([item.embedding for item in answer.data], np.float32), expected.values)
        assert [item.index for item in answer.data] == [0, 1, 2]
        assert answer.usage.prompt_tokens == answer.usage.total_tokens == sum(expected.token_counts)
    assert expected.values.shape == (3, dimensions or 384)
    assert np.array_equal(vectors(embed(embedding, TEXTS[1], dimensions=dimensions)), expected.values[1:2])


def test_token_ids_are_openai_s_unless_the_request_says(embedding, embedder):
    expected, own = embedder.embed(["hello world"]).values, embedder.tokenizer.encode("hello world")
    for ids in ([15339, 1917], [[15339, 1917]]):
        assert np.array_equal(vectors(embed(embedding, ids)), expected)
    assert np.array_equal(vectors(embed(embedding, own, tokenizer="model")), expected)
    assert "looks like this model's token ids" in refusal(embed(embedding, own))
    assert embed(embedding, own, tokenizer="cl100k_base").status_code == 200


def test_the_vocabulary_is_the_one_that_tiktoken_expects():
    data = gzip.decompress(resources.files(cl100k_base).joinpath("vocabulary.gz").read_bytes())
    assert hashlib.sha256(data).hexdigest() in inspect.getsource(openai_public.cl100k_base)


def test_a_long_text_is_refused_or_cut_as_asked(embedding, embedder):
    assert "input[1]" in refusal(embed(embedding, ["Hi", LONG]))
    expected = embedder.embed(["Hi", LONG], truncate=True).values
    for fields in ({"truncate": True}, {"truncate": "END"}, {"truncation": True}, {"truncate_prompt_tokens": -1}):
        response = embed(embedding, ["Hi", LONG], **fields)
        assert np.array_equal(vectors(response), expected)
        assert response.json()["truncated"] == [1]
    with serving(embedder, truncate=True) as server:
        assert embed(server, LONG).json()["truncated"] == [0]
        assert "truncate" in refusal(embed(server, LONG, truncate=False))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input": None}, "input is required"),
        ({"input": []}, "input must not be empty"),
        ({"input": ["a"] * 2049}, "its limit is 2048"),
        ({"input": [[1]] * 2049}, "its limit is 2048"),
        ({"input": ["a", 5]}, "input[1] must be a string"),
        ({"input": [[5], [-1]]}, "input[1] has -1, which is no id"),
        ({"input": [40_000], "tokenizer": "model"}, "out of range"),
        ({"dimensions": 385}, "from 1 to 384"),
        ({"encoding_format": "int8"}, "'float' or 'base64'"),
        ({"truncate": "START"}, "truncate must be a boolean"),
        ({"truncate_prompt_tokens": 5}, "truncate_prompt_tokens"),
        ({"prompt_name": "query"}, "no prompt named 'query'"),
    ],
)
def test_a_bad_field(embedding, fields, cause):
    assert cause in refusal(embedding.http.post("/v1/embeddings", json={"input": "Hi"} | fields))


def test_reranking(reranking, reranker):
    scores, body = reranker.rerank(QUERY, DOCUMENTS).values.tolist(), {"query": QUERY, "documents": DOCUMENTS}
    expected = [{"index": i, "relevance_score": scores[i], "document": {"text": DOCUMENTS[i]}} for i in (1, 2, 0)]
    assert reranking.http.post("/v1/rerank", json=body).json()["results"] == expected
    body |= {"documents": [{"text": text} for text in DOCUMENTS], "top_n": 1, "return_documents": False}
    assert reranking.http.post("/v2/rerank", json=body).json()["results"] == [
        {"index": 1, "relevance_score": scores[1]}
    ]
    assert reranking.http.post("/v1/rerank", json=body | {"documents": []}).json()["results"] == []
    assert "its limit is 2048" in refusal(reranking.http.post("/v1/rerank", json=body | {"documents": [""] * 2049}))
    body["documents"] = ["Hi", LONG]
    assert "documents[1]" in refusal(reranking.http.post("/v1/rerank", json=body))
    assert reranking.http.post("/v1/rerank", json=body | {"truncate": True}).json()["truncated"] == [1]


def test_a_model_says_what_it_cannot_do(server, embedding, reranking):
    chat = {"messages": user("Hi"), "max_tokens": 1, "stream": True}
    for route in ("/v1/chat/completions", "/v1/messages", "/v1/messages/count_tokens"):
        assert "cannot write text" in refusal(embedding.http.post(route, json=chat))
    assert "cannot rerank" in refusal(embedding.http.post("/v1/rerank", json={"query": "a", "documents": ["b"]}))
    assert "no embeddings" in refusal(embed(reranking, "Hi"))
    assert "writes text" in refusal(embed(server, "Hi"))


def test_the_other_routes_work(embedding):
    token_ids = embedding.http.post("/tokenize", json={"prompt": "hello"}).json()["tokens"]
    assert "hello" in embedding.http.post("/detokenize", json={"tokens": token_ids}).json()["prompt"]
    assert embedding.http.get("/v1/models").json()["data"][0]["max_model_len"] == 256
    before = embedding.metric("prompt_tokens_total")
    embed(embedding, "hello")
    assert embedding.metric("prompt_tokens_total") == before + len(token_ids)


def test_a_hang_up_cancels_the_request(embedding, embedder, monkeypatch):
    steps, step = [], embedder._step
    monkeypatch.setattr(embedder, "_step", lambda items: steps.append(items) or step(items))
    data = json.dumps({"input": ["word " * 200] * 100}).encode()
    with held(monkeypatch, embedder, "_step") as entered:
        with socket.create_connection(("127.0.0.1", httpx2.URL(embedding.url).port)) as connection:
            head = b"POST /v1/embeddings HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(data)
            connection.sendall(head + data)
            wait_until(entered.is_set)
        wait_until(lambda: embedding.metric("requests_total", status="499"))
    for _ in range(5):  # an uncancelled request would take a turn between these
        embed(embedding, "Hi").raise_for_status()
    assert sum(len(items[0].tokens) > 100 for items in steps) <= 2


def test_a_closed_model_is_unavailable():
    worker = open_worker(loaded("sentence-transformers/all-MiniLM-L6-v2"))
    worker.close()
    with pytest.raises(UnavailableError):
        asyncio.run(worker.pool(EmbedRequest(["Hi"], None, False, None, None)))
