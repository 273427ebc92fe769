"""Ollama's API, through its official client. scripts/check-agents runs its command line, and LangChain."""

import base64
import json
import shutil
from datetime import UTC, datetime, timedelta

import numpy as np
import ollama
import pytest

from outrider import SamplingParams
from outrider.loading import Progress
from outrider.options import EngineOptions
from outrider.server import response as streaming
from outrider.service import GenerationRequest, open_service
from outrider.text import Infill
from tests.server.running import ASK_WEATHER, WEATHER, held, serving, user
from tests.server.test_chat import Trip
from tests.support import GREETING, TINY
from tests.support.pictures import noise, saved, shape
from tests.support.pooling_models import TEXTS, write_embedder

GREEDY = {"temperature": 0}
TOOLS = [{"type": "function", "function": WEATHER}]


def client_of(server, **how):
    return ollama.Client(server.url, trust_env=False, timeout=120, **how)


def opened(model):
    return open_service(model, EngineOptions(threads=1), Progress(False))


@pytest.fixture
def client(server):
    with client_of(server) as client:
        yield client


def whole(client, messages, **fields):
    return client.chat("any", messages, **{"options": GREEDY} | fields)


def streamed(client, messages, **fields):
    """The last line, with all that came before it."""
    *pieces, last = whole(client, messages, stream=True, **fields)
    assert not any(piece.done or piece.done_reason or piece.eval_count for piece in pieces)
    assert last.message == ollama.Message(role="assistant", content="")
    last.message.content = "".join(piece.message.content for piece in pieces)
    last.message.thinking = "".join(piece.message.thinking or "" for piece in pieces) or None
    last.message.tool_calls = [call for piece in pieces for call in piece.message.tool_calls or ()] or None
    last.logprobs = [entry for piece in pieces for entry in piece.logprobs or ()] or None
    return last


def refusal(response, status=400):
    assert response.status_code == status, response.text
    [(key, message)] = response.json().items()
    assert key == "error"
    return message


@pytest.mark.parametrize("ask", [whole, streamed])
def test_a_chat_is_the_library_s(client, library, ask):
    reply = ask(client, user("Hello"), logprobs=True, top_logprobs=2)
    result = library(user("Hello"), SamplingParams(temperature=0, logprobs=2))
    assert (reply.model, reply.done, reply.done_reason) == ("any", True, "stop")
    assert (reply.message.content, reply.message.thinking) == (GREETING, result.reasoning)
    assert (reply.prompt_eval_count, reply.eval_count) == (result.stats.prompt_tokens, len(result.token_ids))
    assert 0 < reply.load_duration + reply.prompt_eval_duration + reply.eval_duration < 2 * reply.total_duration
    assert abs(datetime.fromisoformat(reply.created_at) - datetime.now(UTC)) < timedelta(minutes=10)
    assert [entry.logprob for entry in reply.logprobs] == result.logprobs
    tops = [[other.logprob for other in entry.top_logprobs] for entry in reply.logprobs]
    assert tops == [[logprob for _, logprob in top] for top in result.top_logprobs]


def get_weather(city: str, days: int) -> str:
    """Get the forecast."""
    return "rainy" if (city, days) == ("Zürich", 3) else "sunny"


@pytest.mark.parametrize(("ask", "tools"), [(whole, TOOLS), (streamed, TOOLS), (whole, [get_weather])])
def test_a_tool_loop(client, ask, tools):
    first = ask(client, user(ASK_WEATHER), tools=tools)
    [call] = first.message.tool_calls
    assert (call.function.name, first.done_reason) == ("get_weather", "stop")
    result = {"role": "tool", "tool_name": "get_weather", "content": get_weather(**call.function.arguments)}
    assert ask(client, [*user(ASK_WEATHER), first.message, result], tools=tools).message.content == "It will be rainy."


def test_a_schema_and_plain_json(client):
    reply = whole(client, user("Say Oslo."), format=Trip.model_json_schema())
    Trip.model_validate_json(reply.message.content)
    assert reply.message.thinking
    loose = client.generate("any", "Hello", format="json", think=False, options=GREEDY | {"num_predict": 9})
    assert loose.response.startswith("{")
    assert whole(client, user("Hello"), format="").message.content == GREETING


@pytest.mark.parametrize(("think", "thinks"), [(False, False), (True, True), ("low", True), ("max", True)])
def test_think(client, think, thinks):
    assert bool(whole(client, user("Hello"), think=think).message.thinking) == thinks
    assert bool(client.generate("any", "Hello", think=think, options=GREEDY).thinking) == thinks


def test_options_are_the_library_s_and_the_rest_is_ignored(client, library):
    shared = {"temperature": 1.5, "seed": 3, "top_k": 30, "top_p": 0.95, "min_p": 0.01, "presence_penalty": 0.5}
    options = ollama.Options(**shared, repeat_penalty=1.3, num_predict=20, num_ctx=8, num_gpu=99, mirostat=0)
    reply = client.generate("any", "def f", raw=True, options=options)
    result = library("def f", SamplingParams(**shared, repetition_penalty=1.3, max_tokens=20))
    assert (reply.response, reply.done_reason, reply.eval_count, reply.context) == (result.text, "length", 20, None)
    stopped = whole(client, user("Count to 9."), options=GREEDY | {"stop": [", 4"], "num_predict": -1})
    assert (stopped.message.content, stopped.done_reason) == ("1, 2, 3", "stop")


def test_the_server_s_defaults_and_cap_hold(service):
    params = SamplingParams(temperature=0, max_tokens=5)
    with serving(service, {"enable_thinking": False}, params) as server, client_of(server) as client:
        reply = client.chat("any", user("Count to 9."), options={"num_predict": 99})
        assert "1, 2, 3, 4".startswith(reply.message.content)
        assert (reply.message.thinking, reply.eval_count, reply.done_reason) == (None, 5, "length")
        assert client.chat("any", user("Hello"), think=True).message.thinking


def test_a_final_assistant_message_is_continued_unless_it_is_empty(client):
    begun = [*user("Count to 5."), {"role": "assistant", "content": "1, 2,"}]
    assert whole(client, begun).message.content == " 3, 4, 5."
    assert whole(client, [begun[0], {"role": "assistant"}]).message == whole(client, begun[:1]).message


def test_a_context_carries_the_conversation_on(client):
    first = client.generate("any", "Hello", system="Be kind.", options=GREEDY)
    *pieces, second = client.generate("any", "Say Oslo.", context=first.context, options=GREEDY, stream=True)
    history = [{"role": "system", "content": "Be kind."}, *user("Hello")]
    chat = whole(client, [*history, {"role": "assistant", "content": first.response}, *user("Say Oslo.")])
    assert "".join(piece.response for piece in pieces) == chat.message.content
    assert second.prompt_eval_count == chat.prompt_eval_count > first.prompt_eval_count
    assert len(second.context) > len(first.context)


def test_a_base_model_goes_on_with_the_text_or_fills_a_gap(tmp_path):
    folder = shutil.copytree(TINY, tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja"))
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config.pop("chat_template", None)
    tags = {"prefix_token": "<think>", "suffix_token": "</think>", "middle_token": "<tool_call>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | tags))
    params, options = SamplingParams(temperature=0, max_tokens=8), GREEDY | {"num_predict": 8}
    with opened(folder) as service, serving(service) as server, client_of(server) as client:
        for prompt, suffix in (("def f(", ""), ("def f(", "):\n"), ("", "import os\n")):
            [generation] = service.submit(GenerationRequest([Infill(prompt, suffix) if suffix else prompt], params))
            result, reply = generation.result(), client.generate("any", prompt, suffix, options=options)
            assert (reply.response, reply.prompt_eval_count) == (result.text, result.stats.prompt_tokens)
        shown = client.show("any")
    assert shown.capabilities == ["completion", "insert"]
    assert ".Suffix" in shown.template  # which Continue looks for


def test_an_image_is_seen(seeing):
    question, image = "What colour is the object?", saved(shape("red", "circle"), "JPEG")
    with client_of(seeing) as client:
        assert "vision" in client.show("any").capabilities
        chat = client.chat("any", [{"role": "user", "content": question, "images": [image]}])
        generated = client.generate("any", question, images=[image])  # from the cache
    assert "red" in chat.message.content.lower()
    assert generated.response == chat.message.content


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF"])
def test_only_images_may_take_a_body_past_its_limit(seer, kind):
    image = base64.b64encode(saved(noise(128, 128), kind)).decode()
    assert len(image) > 4000
    with serving(seer, max_body=2000) as server:
        body = json.dumps({"prompt": "What?", "images": [image], "raw": True})  # which spares the model
        assert "chat template" in refusal(server.http.post("/api/generate", content=body))
        assert "--max-body" in refusal(server.http.post("/api/generate", json={"images": ["a"] * 1000}), 413)


@pytest.mark.parametrize("normalise", [True, False])
def test_embeddings_are_the_library_s(tmp_path, normalise):
    folder, long = write_embedder(tmp_path / "model", normalise=normalise), "word " * 200
    with opened(folder) as service, serving(service) as server, client_of(server) as client:
        expected, reply = service.embed([*TEXTS, long], truncate=True), client.embed("any", [*TEXTS, long])
        lengths = np.linalg.norm(expected.values, axis=1, keepdims=True)
        assert np.array_equal(reply.embeddings, expected.values) == normalise
        np.testing.assert_allclose(reply.embeddings, expected.values / lengths, rtol=1e-6)
        assert reply.prompt_eval_count == sum(expected.token_counts)
        assert client.embed("any", TEXTS[0]).embeddings == reply.embeddings[:1]
        assert client.embeddings("any", long).embedding == expected.values[-1].tolist()
        [short] = client.embed("any", "x", dimensions=8).embeddings
        assert (len(short), np.linalg.norm(short)) == (8, pytest.approx(1))
        assert client.embed("any", []).embeddings == client.embed("any").embeddings == []
        assert client.embeddings("any").embedding == []
        assert client.show("any").capabilities == ["embedding"]
        with pytest.raises(ollama.ResponseError, match=r"the context is 150.*400"):
            client.embed("any", long, truncate=False)
        with pytest.raises(ollama.ResponseError, match="cannot write text"):
            client.generate("any", "Hi")


def test_list_show_and_ps(service):
    context = service.plan.capacity.max_context
    with serving(service, served_model_name="tiny") as server, client_of(server) as client:
        [listed], [running], shown = client.list().models, client.ps().models, client.show("tiny:latest")
        assert server.http.post("/api/show", json={"name": "tiny"}).json()["parameters"] == f"num_ctx {context}"
        assert all(part.isdigit() for part in server.http.get("/api/version").json()["version"].split("."))
        assert server.http.head("/api/tags").status_code == server.http.head("/api/version").status_code == 200
    assert listed.model == running.model == running.name == "tiny:latest"
    assert listed.size == sum(file.stat().st_size for file in TINY.glob("*.safetensors"))
    assert (listed.digest, len(listed.digest)) == (running.digest, 64)
    assert listed.details == running.details == shown.details
    assert (running.size, running.size_vram, running.context_length) == (service.plan.total_bytes, 0, context)
    assert running.expires_at > datetime.now(UTC) + timedelta(days=36_500)
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == context
    assert shown.capabilities == ["completion", "tools", "thinking"]


def test_curl_gets_lines_of_json_by_default(server):
    body = {"prompt": "Hello", "options": GREEDY | {"regex": "a\u2028b"}}
    form = {"content-type": "application/x-www-form-urlencoded"}
    response = server.http.post("/api/generate", content=json.dumps(body), headers=form)
    assert response.headers["content-type"] == "application/x-ndjson"
    assert "".join(json.loads(line)["response"] for line in response.text.splitlines()) == "a\u2028b"
    page = form | {"origin": "http://elsewhere.example"}
    assert "--allow-origin" in refusal(server.http.post("/api/generate", content=json.dumps(body), headers=page), 403)


def test_a_silent_stream_is_kept_open(service, client, monkeypatch):
    monkeypatch.setattr(streaming, "KEEP_ALIVE_SECONDS", 0.02)
    pieces = whole(client, user("Hello"), stream=True)
    with held(monkeypatch, service.engine, "step"):
        waiting = next(pieces)
    assert (waiting.message.content, waiting.message.thinking, waiting.done) == ("", None, False)
    assert "".join(piece.message.content for piece in pieces) == GREETING


def test_a_stream_that_fails_ends_with_its_error(client, monkeypatch):
    monkeypatch.setattr("outrider.server.worker.Worker._take", lambda *_: 1 / 0)
    with pytest.raises(ollama.ResponseError, match="failed with ZeroDivisionError"):
        list(whole(client, user("Hello"), stream=True))


def test_a_key_is_asked_for_in_ollama_s_shape(service):
    with serving(service, api_key="secret") as server:
        assert "API key" in refusal(server.http.get("/api/tags"), 401)
        with client_of(server, headers={"authorization": "Bearer secret"}) as client:
            assert client.list().models


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda client: client.pull("llama3"), "`outrider pull MODEL`"),
        (lambda client: list(client.pull("llama3", stream=True)), "`outrider pull MODEL`"),
        (lambda client: client.delete("llama3"), "`outrider rm MODEL`"),
        (lambda client: client.copy("a", "b"), "--served-model-name"),
        (lambda client: client.push("a"), "`outrider list`"),
        (lambda client: client.create("a", from_="b"), "`outrider serve`"),
        (lambda client: client.create_blob(TINY / "config.json"), "`outrider serve`"),
    ],
)
def test_managing_models_is_refused_with_our_command(client, call, words):
    with pytest.raises(ollama.ResponseError) as caught:
        call(client)
    assert caught.value.status_code == 400
    assert words in caught.value.error


@pytest.mark.parametrize(
    ("route", "fields", "words"),
    [
        ("chat", {"messages": [{"role": "robot", "content": "Hi"}]}, "messages[0].role must be"),
        ("chat", {"messages": [{"role": "user", "images": ["aGk="]}]}, "cannot see images"),
        ("chat", {"messages": user("word " * 40_000)}, "the input length exceeds the context length"),
        ("chat", {"tools": [{"function": {}}]}, "tools[0].function.name is required"),
        ("chat", {"think": "deeply"}, "think must be"),
        ("chat", {"format": "yaml"}, "format must be"),
        ("chat", {"format": {"type": "nothing"}}, "schema"),
        ("chat", {"keep_alive": "5 minutes"}, "keep_alive: '5 minutes' is not a duration"),
        ("chat", {"options": {"temperature": "hot"}}, "options.temperature must be a number"),
        ("chat", {"options": {"top_p": 7}}, "top_p"),
        ("chat", {"options": {"seed": 0.5}}, "options.seed must be an integer"),
        ("chat", {"top_logprobs": 2}, "needs logprobs"),
        ("generate", {"template": "{{ .System }}"}, "--chat-template"),
        ("generate", {"raw": True, "system": "Be kind."}, "raw cannot"),
        ("generate", {"context": [1, 2, 3]}, "context must be"),
        ("generate", {"suffix": "x"}, "no fill-in-the-middle tokens"),
        ("embed", {"input": [1]}, "input[0] must be a string"),
        ("embed", {"input": "Hi"}, "embed"),
    ],
)
def test_a_mistake_is_named_before_the_stream_begins(server, route, fields, words):
    body = {"chat": {"messages": user("Hi")}, "generate": {"prompt": "Hi"}}.get(route, {}) | fields
    assert words in refusal(server.http.post(f"/api/{route}", json=body))


def test_a_wrong_address_is_explained(server):
    assert refusal(server.http.post("/api/nothing"), 404) == "There is no route POST '/api/nothing'."
    assert "Ollama client has no path" in server.http.post("/v1/api/chat").json()["error"]["message"]
