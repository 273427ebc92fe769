"""OpenAI's batch format, against the `openai` package's types and against the server."""

import json

import numpy as np
from openai.types import BatchError, Completion, CreateEmbeddingResponse, ErrorObject
from openai.types.chat import ChatCompletion

from outrider import LLM
from outrider.loading import Progress
from outrider.options import EngineOptions
from outrider.service import open_service
from tests.cli.process import DIRECT
from tests.server.running import ASK_WEATHER, WEATHER, serving, user
from tests.support import GREETING, TINY
from tests.support.pooling_models import TEXTS, write_embedder

CHAT, COMPLETIONS, EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"


def line(url, name="a", **body):
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": {"model": "gpt-4o", **body}})


def run(cli, lines, *flags, model=TINY):
    return cli("batch", model, "-", "--threads", "1", *flags, stdin="\n".join(lines).encode())


def test_a_line_is_answered_as_the_server_answers_its_body(cli):
    requests = [
        (CHAT, {"messages": user("Hello"), "seed": 3, "n": 2, "logprobs": True, "max_completion_tokens": 9}),
        (CHAT, {"messages": user(ASK_WEATHER), "tools": [{"type": "function", "function": WEATHER}], "seed": 1}),
        (COMPLETIONS, {"prompt": ["def", "import"], "seed": 2, "logprobs": 2}),
        (CHAT, {"messages": [{"role": "user", "content": 5}]}),
        (CHAT, {"messages": user("Hello"), "top_p": 7}),
    ]
    outcome = run(cli, [line(url, f"r{index}", **body) for index, (url, body) in enumerate(requests)])
    with open_service(TINY, EngineOptions(threads=1), Progress(False)) as service, serving(service) as server:
        replies = [server.http.post(url, json=body) for url, body in requests]
    assert (outcome.status, [reply.status_code for reply in replies]) == (1, [200, 200, 200, 400, 400])
    assert len({record["id"] for record in outcome.objects}) == len(requests)
    for index, (record, reply, (url, _)) in enumerate(zip(outcome.objects, replies, requests, strict=True)):
        response = record["response"]
        assert (record["custom_id"], record["error"], response["status_code"]) == (f"r{index}", None, reply.status_code)
        if reply.is_error:
            assert response["body"] == reply.json()
            ErrorObject.model_validate(response["body"]["error"])
            continue
        kind = ChatCompletion if url == CHAT else Completion
        ours, served = (kind.model_validate(body) for body in (response["body"], reply.json()))
        varying = {"id": True, "created": True, "choices": {"__all__": {"stats"}}, "usage": {"prompt_tokens_details"}}
        assert ours.model_dump(exclude=varying) == served.model_dump(exclude=varying)


def test_flags_are_defaults_and_nothing_streams(cli):
    lines = [
        line("/chat/completions", messages=user("Hello"), stream=True, max_tokens=99),
        line(CHAT, messages=user("Hello")),
        line(COMPLETIONS, prompt="def"),
        line(COMPLETIONS, prompt="def", max_tokens=20, ignore_eos=True),
        line(COMPLETIONS, prompt="import os", max_tokens=0, echo=True, logprobs=1),
    ]
    bodies = [record["response"]["body"] for record in run(cli, lines, *DIRECT, "--max-tokens", "2").objects]
    assert bodies[0]["choices"][0]["message"]["content"] == GREETING
    assert [body["usage"]["completion_tokens"] for body in bodies[1:]] == [2, 2, 20, 0]
    assert "".join(bodies[-1]["choices"][0]["logprobs"]["tokens"]) == "import os"


def test_a_line_that_names_no_request_gets_an_error_and_no_response(cli):
    good = json.loads(line(COMPLETIONS, prompt="x", max_tokens=1))
    bad = {
        json.dumps(good)[:-9]: "invalid_json_line",
        json.dumps(good | {"custom_id": None}): "invalid_custom_id",
        json.dumps(good | {"method": "GET"}): "invalid_method",
        json.dumps(good | {"url": "/v1/files"}): "invalid_url",
        json.dumps(good | {"body": []}): "invalid_body",
        "{": "invalid_json_line",
    }
    odd = [line(EMBEDDINGS, input="x"), line(COMPLETIONS, prompt="\ud800"), line(COMPLETIONS, prompt=[5] * 99)]
    *errors, unable, surrogate, long, last = run(cli, [*bad, *odd, json.dumps(good)], "--max-context", "64").objects
    for number, (record, code) in enumerate(zip(errors, bad.values(), strict=True), 1):
        error = BatchError.model_validate(record["error"])
        assert (record["response"], error.code, error.line) == (None, code, number)
    assert [each["response"]["status_code"] for each in (unable, surrogate, long, last)] == [400, 400, 400, 200]
    assert long["response"]["body"]["error"]["code"] == "context_length_exceeded"


def test_a_bad_line_of_our_own_keeps_our_own_error(cli):
    cut = json.dumps({"messages": user("Hi"), "tools": [{"parameters": {"url": {}, "method": "POST"}}]})[:-1]
    deep = '{"prompt": "x", "id": ' + "[" * 600 + "]" * 600 + "}"
    errors = run(cli, [cut, "{", '{"prompt": "x", "url": "a.html"}', deep]).objects
    assert [error["line"] for error in errors] == [1, 2, 3, 4]
    for error, cause in zip(errors, ["Invalid JSON", "Invalid JSON", "no field 'url'", "nested"], strict=True):
        assert cause in error["error"]


def test_embeddings_are_those_of_the_library_and_resume(cli, tmp_path):
    (tmp_path / "model").mkdir()
    model, path = write_embedder(tmp_path / "model"), tmp_path / "out.jsonl"
    lines = [line(EMBEDDINGS, input=TEXTS), line(EMBEDDINGS, input="x", dimensions=4), line(CHAT, messages=user("Hi"))]
    assert run(cli, lines[:1], "-o", path, model=model).status == 0
    assert "another model" in run(cli, lines, "-o", path, "--weights", "f32", model=model).err
    assert "3 requests (1 from before), 1 failed" in run(cli, lines, "-o", path, model=model).err
    *bodies, refusal = [json.loads(text)["response"]["body"] for text in path.read_bytes().splitlines()]
    with LLM(model, threads=1) as llm:
        for body, expected in zip(bodies, [llm.embed(TEXTS), llm.embed("x", dimensions=4)], strict=True):
            assert np.array_equal([each.embedding for each in CreateEmbeddingResponse(**body).data], expected)
    assert "cannot write text" in refusal["error"]["message"]
