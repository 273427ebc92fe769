"""Several models in one server."""

import asyncio
import json
import math
import random
import shutil
import signal
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import anthropic
import openai
import pytest

from outrider.cli.app import execute
from outrider.cli.serve_several import open_pool
from outrider.engine import Engine
from outrider.loading import Progress
from outrider.options import EngineOptions
from outrider.sampling import SamplingParams
from outrider.server.catalog import Entry
from outrider.server.options import ServerOptions
from outrider.service import open_service
from tests.checkpoints.conftest import hub  # noqa: F401
from tests.checkpoints.fake_hub import REPO
from tests.server.running import command, held, listening, send_raw, serving, user, wait_until
from tests.support import TINY
from tests.support.pooling_models import write_embedder
from tests.support.several import draw_request, gist, write_variant
from tests.support.systems import needs_signals

SIZES = {"threads": 1, "max_context": 512, "max_seqs": 4, "prefill_chunk": 64, "cache_memory": "4M", "speculate": "off"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    for seed, name in enumerate("abc"):
        write_variant(folder / name, seed)
    write_embedder(folder / "e")
    return folder


@pytest.fixture(autouse=True)
def in_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)


@pytest.fixture(scope="module")
def model_bytes(folder):
    with open_pool(
        [str(folder / "a"), str(folder / "b")], EngineOptions(**SIZES), ServerOptions(), SamplingParams()
    ) as pool:
        return pool._catalog.entries[str(folder / "a")].prepared.info.memory_bytes


@pytest.fixture
def start(model_bytes):
    @contextmanager
    def start(names="abce", room=2.7, idle_minutes=None, api_key=None, **options):
        settings = ServerOptions(port=0, drain_seconds=0, idle_minutes=idle_minutes, api_key=api_key)
        options = EngineOptions(**SIZES | options, memory=int(room * model_bytes))
        with open_pool(list(names), options, settings, SamplingParams()) as pool, listening(pool, settings) as server:
            server.pool = pool
            yield server

    return start


def loaded(server):
    return sorted(resident.name for resident in list(server.pool._loader.clients))


def complete(server, model, **body):
    return server.http.post("/v1/completions", json={"model": model, "prompt": "def", "max_tokens": 2} | body)


def test_mixed_requests_get_the_answers_that_they_have_alone(start, model_bytes, monkeypatch):
    rng, alone = random.Random(0), {}
    requests = [draw_request(rng, "abc", "e") for _ in range(48)]
    for name in "abce":
        with open_service(name, EngineOptions(threads=1), Progress(False)) as service, serving(service) as server:
            for index, (route, body) in enumerate(requests):
                if body["model"] == name:
                    alone[index] = gist(route, body, server.http.post(route, json=body))
    services, most_alive, load = [], [], Entry.load

    def watched(entry, progress):
        service = load(entry, progress)
        services.append((weakref.ref(service.engine if entry.name != "e" else service), entry.prepared.info))
        most_alive.append(sum(info.memory_bytes for engine, info in services if engine()))
        return service

    monkeypatch.setattr(Entry, "load", watched)
    with start() as server, ThreadPoolExecutor(8) as clients:
        answers = list(clients.map(lambda each: gist(*each, server.http.post(each[0], json=each[1])), requests))
        unlike = {
            str(complete(server, name, logprobs=0, temperature=0).json()["choices"][0]["logprobs"]) for name in "abc"
        }
    assert dict(enumerate(answers)) == alone
    assert (len(unlike), all(text or numbers for text, numbers in answers)) == (3, True)
    assert len(services) >= 4  # in which order the requests come decides how many more
    assert 2 * model_bytes <= max(most_alive) <= 2.7 * model_bytes


def test_every_route_knows_the_models_and_none_is_loaded_to_list_them(start, model_bytes):
    with start() as server:
        listed = {model.id: model for model in server.openai.models.list()}
        assert [model.id for model in server.anthropic.models.list()] == list(listed) == list("abce")
        assert listed["e"].max_model_len < listed["a"].max_model_len == 512  # each takes what it can
        assert ("completion" in listed["a"].capabilities, listed["e"].capabilities) == (True, ["embedding"])
        assert server.openai.models.retrieve("B:latest").id == "b"
        assert server.http.get("/health").status_code == 200
        mistakes = [
            ("/v1/completions", {"model": "e", "prompt": "x"}, "e cannot write text"),
            ("/v1/embeddings", {"model": "a", "input": "x"}, "a cannot embed"),
            ("/v1/rerank", {"model": "e", "query": "x", "documents": ["y"]}, "e cannot rerank"),
            ("/v1/completions", {"model": "a", "prompt": "x", "temperature": -1}, "temperature"),
            ("/v1/completions", {"prompt": "x"}, "model is required. This server has a, b, c, e."),
        ]
        for route, body, words in mistakes:
            response = server.http.post(route, json=body)
            assert (response.status_code, words in response.text) == (400, True), response.text
        assert loaded(server) == []
        assert server.anthropic.messages.count_tokens(model="a", messages=user("Hi")).input_tokens > 2
        tokens = server.http.post("/tokenize", json={"model": "e", "prompt": "yes"}).json()["tokens"]
        assert "yes" in server.http.post("/detokenize", json={"model": "e", "tokens": tokens}).json()["prompt"]
        assert (server.metric("slots", model="a"), server.metric("model_memory_bytes", model="a")) == (4, model_bytes)
        assert server.metric("replicas_up") == 2


def test_no_name_reaches_a_file_or_the_hub(start, hub, folder):  # noqa: F811
    names = ["c", "./a", "a/", "a/../c", str(folder / "a"), str(TINY), "~", "a\0", REPO, f"{REPO}:Q4_K_M", "x" * 9999]
    with start("ab") as server:
        for name in names:
            with pytest.raises(openai.NotFoundError, match=r"was not found\. This server has a, b\.") as error:
                server.openai.chat.completions.create(model=name, messages=user("Hi"))
            assert error.value.code == "model_not_found"
        with pytest.raises(anthropic.NotFoundError):
            server.anthropic.messages.create(model="c", max_tokens=1, messages=user("Hi"))
        assert server.http.get(f"/v1/models/{folder}/c").status_code == 404
        assert (loaded(server), hub.requests) == ([], [])


def test_with_no_model_named_those_on_the_machine_are_served_as_they_come_and_go(start, hub, folder):  # noqa: F811
    def publish(name):
        return {file.name: file.read_bytes() for file in (folder / name).iterdir()}

    def answer():
        requests = len(hub.requests)
        response, listed = complete(server, REPO, temperature=0, logprobs=0), server.openai.models.list().data
        assert (len(listed), len(hub.requests)) == (response.status_code == 200, requests)
        return response.json()["choices"][0]["logprobs"] if listed else response.status_code

    hub.files = publish("a")
    with start([]) as server:
        assert answer() == 404
        assert execute(["pull", REPO, "--threads=1"]) == 0
        first = answer()
        hub.push(publish("b"))
        assert execute(["pull", REPO, "--threads=1"]) == 0
        assert answer() not in (first, 404)
        wait_until(lambda: loaded(server) == [REPO])
        assert execute(["rm", REPO]) == 0
        assert answer() == 404
        wait_until(lambda: not loaded(server))


def test_a_download_beside_a_model_does_not_unload_it_and_what_cannot_run_is_not_found(start, hub, folder, tmp_path):  # noqa: F811
    hub.files = {file.name: file.read_bytes() for file in (folder / "a").iterdir()}
    assert execute(["pull", REPO, "--threads=1"]) == 0
    (tmp_path / "cache/models--owner--half/snapshots").mkdir(parents=True)
    with start([]) as server:
        assert complete(server, REPO).status_code == 200
        clients = dict(server.pool._loader.clients)
        (tmp_path / "cache/models--owner--model/blobs/abc.incomplete").write_bytes(b"half")
        assert [model.id for model in server.openai.models.list()] == [REPO]
        assert (complete(server, REPO).status_code, server.pool._loader.clients) == (200, clients)
        response = complete(server, "owner/half")
        assert (response.status_code, "`outrider pull owner/half`" in response.text) == (404, True)


def test_a_tokenizer_that_panics_leaves_the_room_to_others(start, folder, tmp_path):
    file = shutil.copytree(folder / "b", tmp_path / "broken") / "tokenizer.json"
    normalizer = {"type": "Precompiled", "precompiled_charsmap": "AAA!"}
    file.write_text(json.dumps(json.loads(file.read_bytes()) | {"normalizer": normalizer}))
    with start(["a", str(file.parent)], room=1.5) as server:
        response = complete(server, str(file.parent))
        assert (response.status_code, "tokenizer.json is damaged" in response.text) == (500, True)
        assert complete(server, "a").status_code == 200


@pytest.mark.parametrize("damaged", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_model_that_fails_to_load_fails_alone_and_can_be_mended(start, folder, tmp_path, damaged):
    broken = shutil.copytree(folder / "b", tmp_path / "broken")
    (broken / damaged).write_bytes((folder / "b" / damaged).read_bytes()[:200])
    with start(["a", str(broken)]) as server, ThreadPoolExecutor(4) as clients:
        responses = list(clients.map(lambda name: complete(server, name), ["a", str(broken)] * 2))
        assert [response.status_code for response in responses] == [200, 500] * 2
        assert f"{broken} cannot be loaded. " in responses[1].json()["error"]["message"]
        assert damaged in responses[1].text
        assert [model.id for model in server.openai.models.list()] == ["a", str(broken)]
        shutil.copy(folder / "b" / damaged, broken)
        assert complete(server, str(broken)).status_code == 200


def test_a_load_holds_up_no_other_model(start, monkeypatch):
    with start() as server, ThreadPoolExecutor(1) as client:
        complete(server, "a")
        with held(monkeypatch, Entry, "load") as entered:
            slow = client.submit(complete, server, "b")
            assert entered.wait(120)
            assert complete(server, "a").status_code == 200
            assert server.metric("waiting_sequences", model="b") == 1
        assert slow.result().status_code == 200


def test_a_model_stays_while_it_answers_and_a_client_may_leave_the_queue(start, monkeypatch):
    with start(room=1.5) as server, ThreadPoolExecutor(2) as clients:
        with held(monkeypatch, Engine, "step") as entered:
            running = clients.submit(complete, server, "a")
            assert entered.wait(120)
            with send_raw(server, {"model": "b", "prompt": "def"}):
                wait_until(lambda: server.metric("waiting_sequences", model="b"))
            wait_until(lambda: not server.metric("waiting_sequences", model="b"))
            waiting = clients.submit(complete, server, "c")
            wait_until(lambda: server.metric("waiting_sequences", model="c"))
            assert loaded(server) == ["a"]
        assert (running.result().status_code, waiting.result().status_code, loaded(server)) == (200, 200, ["c"])
        assert server.metric("requests_total", status="499") == 1


def test_stopping_fails_those_that_wait(start, monkeypatch):
    with ThreadPoolExecutor(2) as clients, start(room=1.5) as server:
        with held(monkeypatch, Entry, "load") as entered:
            responses = [clients.submit(complete, server, "a")]
            assert entered.wait(120)
            responses.append(clients.submit(complete, server, "b"))
            wait_until(lambda: server.metric("waiting_sequences", model="b"))
            server.pool._loader._closed.set()
        assert [response.result().status_code for response in responses] == [503, 503]
        assert (loaded(server), server.http.get("/health").status_code) == ([], 503)


@pytest.mark.parametrize("has_folder", [True, False])
def test_a_prefix_cache_comes_back_from_its_folder(start, tmp_path, has_folder):
    def cached(model):
        usage = complete(server, model, prompt="import the sky " * 40).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] > usage["prompt_tokens"] / 2

    with start(room=1.5, cache_dir=tmp_path / "cache" if has_folder else None) as server:
        assert [cached(model) for model in "abab"] == [False, False, has_folder, has_folder]


def test_each_models_draft_memory_comes_back_from_the_folder(start, tmp_path):
    def accepted(model):
        reply = complete(server, model, max_tokens=40, temperature=1, seed=3, ignore_eos=True).json()
        assert loaded(server) == [model]
        return reply["choices"][0]["stats"]["accepted_tokens"]

    with start(room=1.6, cache_dir=tmp_path, speculate="memory", draft_memory="1MiB", draft_tokens=4) as server:
        a, b, a_again, b_again = map(accepted, "abab")
    assert max(a, b) + 8 < min(a_again, b_again)
    assert len(list(tmp_path.glob("memory-v1-*/unsalted"))) == 2


def test_an_idle_model_leaves_and_takes_its_memory_along(start, monkeypatch):
    engines, load = [], Entry.load

    def watched(entry, progress):
        service = load(entry, progress)
        engines.append(weakref.ref(service.engine))
        return service

    monkeypatch.setattr(Entry, "load", watched)
    with start("a", idle_minutes=0.002) as server:
        assert complete(server, "any name").json()["model"] == "a"
        wait_until(lambda: not server.pool._residency.residents)
        assert [engine() for engine in engines] == [None]
        assert complete(server, None).status_code == 200


def test_a_request_sets_how_long_its_model_stays(start):
    def call(work):
        return asyncio.run_coroutine_threadsafe(work, server.pool._loop).result()

    async def stay(name, keep_alive):
        await (await server.pool.get(name, keep_alive)).load()
        return {each.model.model_info.name: each.expires_at - time.time() for each in server.pool.loaded()}

    with start() as server:
        complete(server, "a")
        assert call(stay("b", math.inf)) == {"a": pytest.approx(1800, abs=120), "b": math.inf}
        assert call(stay("b", None))["b"] == math.inf
        call(stay("a", 0))
        wait_until(lambda: loaded(server) == ["b"])
        call(call(server.pool.get("b")).unload())
        assert loaded(server) == []


def test_every_route_asks_for_the_key_and_refuses_a_foreign_page(start):
    with start(api_key="key") as server:
        paths = server.http.get("/openapi.json", headers={"x-api-key": "key"}).json()["paths"]
        routes = [(method, path) for path in paths if path != "/health" for method in paths[path]]
        routes += [("post", "/api/pull"), ("delete", "/api/delete"), ("head", "/api/tags")]
        assert {("post", "/api/chat"), ("get", "/api/version"), ("post", "/infill")} <= set(routes)
        for headers, status in (({}, 401), ({"x-api-key": "key", "origin": "http://site.example"}, 403)):
            responses = [server.http.request(*route, json={"model": "a"}, headers=headers) for route in routes]
            assert {response.status_code for response in responses} == {status}
        assert loaded(server) == []


@needs_signals
def test_the_command():
    with command("e", "--threads=1", "--memory=256M", model="a") as (process, server):
        assert "a: context " in server.start_log
        assert complete(server, "a").status_code == 200
        assert server.openai.embeddings.create(model="e", input="x", encoding_format="float").model == "e"
        process.send_signal(signal.SIGTERM)
        assert (process.wait(), process.stderr.read().count("Loaded in")) == (0, 2)
