import asyncio
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import anthropic
import httpx2
import openai
import pytest

from outrider import LLM, SamplingParams
from outrider.cli.app import execute
from outrider.loading import ModelFiles, Progress
from outrider.options import EngineOptions
from outrider.server.worker import Worker
from outrider.service import GenerationRequest, Service
from outrider.text import Conversation
from tests.server.running import ENDLESS, command, events, held, send_raw, serving, user, wait_until
from tests.support import TINY
from tests.support.systems import interrupt, needs_signals

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of completions

SHORT = {"prompt": "def", "max_tokens": 2}


def test_the_api_key(service):
    with serving(service, api_key="key") as server:
        assert server.openai.models.list().data
        assert server.anthropic.models.list().data
        with pytest.raises(openai.AuthenticationError):
            server.openai.with_options(api_key="wrong").models.list()
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            server.anthropic.with_options(api_key="wrong").models.list()
        public = {path for path in ("/", "/health", "/metrics", "/v1/models") if server.http.get(path).is_success}
        assert public == {"/", "/health"}
        assert server.http.post("/tokenize", headers={"x-api-key": "é".encode()}).status_code == 401


def test_foreign_hosts_and_origins_are_refused(server, service):
    def status(clients, **headers):
        return clients.http.post("/v1/completions", json=SHORT, headers=headers).status_code

    assert [status(server, host=name) for name in ("localhost:1", "[::1]:1", "127.0.0.1")] == [200] * 3
    assert [status(server, host=name) for name in ("site.example", "localhost.site.example")] == [403] * 2
    assert status(server, origin=server.url) == 200
    assert [status(server, origin=name) for name in ("http://site.example", "null", "http://localhost:1")] == [403] * 3
    preflight = {"origin": "http://site.example", "access-control-request-method": "POST"}
    assert "access-control-allow-origin" not in server.http.options("/v1/completions", headers=preflight).headers

    with serving(service, allow_origin=["http://site.example"], allow_host=["site.example"], api_key="key") as other:
        allowed = other.http.options("/v1/completions", headers=preflight)
        assert allowed.headers["access-control-allow-origin"] == "http://site.example"
        assert status(other, origin="http://site.example", authorization="Bearer key") == 200
        assert status(other, host="site.example:80", authorization="Bearer key") == 200
        assert status(other, origin="http://other.example", authorization="Bearer key") == 403


def test_a_full_queue(service):
    with serving(service, max_queue=1) as server:
        with server.http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True, "n": 9}):
            with pytest.raises(openai.RateLimitError, match="--max-queue") as refusal:
                server.openai.completions.create(model="any", **SHORT)
            assert refusal.value.response.headers["retry-after"] == "1"
            wait_until(lambda: (server.metric("running_sequences"), server.metric("waiting_sequences")) == (8, 1))
        server.wait_until_idle()
        assert server.openai.completions.create(model="any", n=20, **SHORT).choices


@pytest.mark.parametrize("streams", [False, True])
def test_a_hang_up_frees_the_sequence(server, streams):
    before = server.metric("requests_total", status="499"), server.metric("generated_tokens_total")
    with send_raw(server, ENDLESS | {"stream": streams}):
        wait_until(lambda: server.metric("kv_blocks_used"))
    wait_until(lambda: not server.metric("kv_blocks_used"))
    assert (server.metric("requests_total", status="499") - 1, server.metric("generated_tokens_total")) == before


def test_a_slow_template_blocks_nobody(server, service, monkeypatch):
    with ThreadPoolExecutor() as pool, held(monkeypatch, service.prompts.template, "render") as entered:
        pool.submit(server.http.post, "/v1/chat/completions", json={"messages": user("Hi"), "max_tokens": 1})
        assert entered.wait(60)
        assert server.http.post("/v1/completions", json=SHORT).is_success


def test_slow_tokenizing_delays_no_generation(service, monkeypatch):
    worker = Worker(service)

    async def generate_behind_tokenizing():
        with held(monkeypatch, service.prompts.template, "render"):
            waiting = [asyncio.create_task(worker.tokenize(Conversation(user("Hi")))) for _ in range(8)]
            await asyncio.sleep(0)
            async with asyncio.timeout(60):
                news = [item async for item in worker.run(GenerationRequest(["def"], SamplingParams(max_tokens=1)))]
        await asyncio.gather(*waiting)
        return news

    assert asyncio.run(generate_behind_tokenizing())[-1][0].result


@pytest.mark.parametrize(
    ("route", "sign"),
    [
        ("/v1/chat/completions", '"delta":{},"logprobs":null,"finish_reason":null'),
        ("/v1/messages", "event: ping"),
        ("/v1/responses", "event: response.in_progress"),
    ],
)
def test_health_and_keep_alives_during_a_long_prefill(server, service, monkeypatch, route, sign):
    monkeypatch.setattr("outrider.server.response.KEEP_ALIVE_SECONDS", 0.02)
    body = {"messages": user("Hi"), "input": "Hi", "max_tokens": 1, "max_output_tokens": 1, "stream": True}
    prefill = held(monkeypatch, service.engine.runner, "step")
    with prefill as entered, server.http.stream("POST", route, json=body) as response:
        assert entered.wait(60)
        assert server.http.get("/health").json() == {"status": "ok"}
        signs = (line for line in response.iter_lines() if sign in line)
        assert len(list(islice(signs, 3))) == 3  # a response also opens with one
    server.wait_until_idle()


def test_64_clients_of_which_a_third_hang_up(server):
    rng = random.Random(0)
    prompts = [f"{rng.choice(['import os', 'class Error:', 'def main():'])}\n# {rng.randrange(8)}\n" for _ in range(64)]
    settings = [{"max_tokens": rng.randrange(4, 32), "seed": seed, "temperature": 0.9} for seed in range(64)]

    async def ask(client, index):
        fields = {"model": "any", "prompt": prompts[index], **settings[index]}
        if index % 3 == 0:
            stream = await client.completions.create(**fields | {"max_tokens": 30000}, stream=True)
            async with stream:
                if index % 2:
                    await anext(stream)
            return None
        if index % 2:
            return (await client.completions.create(**fields)).choices[0].text
        return "".join(
            [chunk.choices[0].text async for chunk in await client.completions.create(**fields, stream=True)]
        )

    async def crowd():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="key", max_retries=0) as client:
            return await asyncio.gather(*(ask(client, index) for index in range(64)))

    texts = asyncio.run(crowd())
    server.wait_until_idle()
    assert server.metric("kv_blocks_used") == 0
    with LLM(TINY, threads=1, speculate="off", prefix_cache=False) as llm:
        for index in (index for index in range(64) if index % 3):
            assert texts[index] == llm.generate(prompts[index], SamplingParams(**settings[index]))[0].text


def test_requests_that_together_exceed_the_pool_all_finish():
    with (
        Service(ModelFiles(TINY), EngineOptions(threads=1, kv_tokens=128), Progress(False)) as service,
        serving(service) as server,
    ):
        body = ENDLESS | {"max_tokens": 100, "n": 4}
        assert server.http.post("/v1/completions", json=body).json()["usage"]["completion_tokens"] == 400
        assert server.metric("preemptions_total") > 0


def test_users_who_arrive_together_compute_their_system_prompt_once(server, service, monkeypatch):
    system = {"role": "system", "content": "These are the rules of the house. " * 30}
    bodies = [{"messages": [system, *user(f"Say {city}.")], "max_tokens": 1} for city in ("Oslo", "Lima", "Rome")]
    server.wait_until_idle()
    with ThreadPoolExecutor() as pool:
        with held(monkeypatch, service.engine.runner, "step") as entered:
            pool.submit(server.http.post, "/v1/completions", json=SHORT)
            assert entered.wait(60)
            how = {"method": "POST", "url": "/v1/chat/completions"}
            requests = [server.http.build_request(**how, json=body | {"stream": True}) for body in bodies]
            responses = [server.http.send(request, stream=True) for request in requests]
        for response in responses:
            response.read()
    stats = [events(response)[-2]["choices"][0]["stats"] for response in responses]
    assert [each["cached_tokens"] > 0.9 * each["prompt_tokens"] for each in stats] == [False, True, True]


def test_other_commands_do_not_import_the_server():
    code = "import sys, outrider.cli.app; print(*{'fastapi', 'uvicorn', 'pydantic', 'ray'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code]).split() == []


def test_metrics_add_up(server):
    names = ["prompt_tokens", "cached_tokens", "drafted_tokens", "accepted_tokens"]
    body = {"messages": user("Count to 7."), "temperature": 0}
    server.http.post("/v1/chat/completions", json=body)
    before = [server.metric(f"{name}_total") for name in names], server.metric("time_to_first_token_seconds_count")
    stats = server.http.post("/v1/chat/completions", json=body).json()["choices"][0]["stats"]
    for name, earlier in zip(names, before[0], strict=True):
        assert server.metric(f"{name}_total") - earlier == stats[name] > 0
    assert server.metric("time_to_first_token_seconds_count") == before[1] + 1
    assert 0 < server.metric("cache_bytes_used") <= server.metric("cache_bytes") <= 64 << 20


def test_a_port_in_use_is_found_before_the_model(server, capfd):
    port = httpx2.URL(server.url).port
    assert execute(["serve", "/no/such/model", f"--port={port}"]) == 2
    assert capfd.readouterr().err == f"Error: Port {port} is in use on 127.0.0.1. Choose another with --port.\n"


@pytest.mark.parametrize(
    ("flags", "cause"), [(["--backend=torch", "--device=cuda"], "only on the CPU"), ([], 'pip install ".[cluster]"')]
)
def test_replicas_that_cannot_run_are_refused(monkeypatch, capfd, flags, cause):
    monkeypatch.setattr("outrider.cli.serve.find_spec", lambda name: None)
    assert execute(["serve", str(TINY), "--port=0", "--replicas=2", *flags]) == 2
    assert cause in capfd.readouterr().err


@needs_signals
def test_sigterm_drains_and_flushes_the_disk_cache(tmp_path):
    body = {"prompt": "a private prompt " * 20, "max_tokens": 600, "ignore_eos": True}
    with command("--threads=1", "--cache-dir", tmp_path) as (process, server):
        assert "up to " in server.start_log  # the planned memory
        with server.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as response:
            process.terminate()
            text = response.read().decode()
        log = process.stderr.read()
        assert process.wait() == 0
    assert '"finish_reason":"length"' in text
    assert text.endswith("data: [DONE]\n\n")
    assert "/v1/completions 200" in log
    assert "private" not in log
    with LLM(TINY, threads=1, cache_dir=tmp_path) as llm:
        stats = llm.generate(body["prompt"], SamplingParams(max_tokens=1))[0].stats
    assert stats.cached_tokens == stats.prompt_tokens - 1


@pytest.mark.parametrize(
    ("sign", "status"), [pytest.param(signal.SIGTERM, 0, marks=needs_signals), (signal.SIGINT, 130)]
)
def test_the_end_of_the_drain_fails_what_still_runs(monkeypatch, sign, status):
    monkeypatch.setenv("OUTRIDER_API_KEY", "key")
    with command("--threads=1", "--drain-seconds", 0.1 if sign == signal.SIGTERM else 1000) as (process, server):
        assert server.http.get("/v1/models").status_code == 401
        stream = server.http.stream(
            "POST", "/v1/completions", json=ENDLESS | {"stream": True}, headers={"x-api-key": "key"}
        )
        with stream as response:
            interrupt(process) if sign == signal.SIGINT else process.terminate()
            assert "The server is shutting down." in response.read().decode()
        assert "Traceback" not in process.stderr.read()
        assert process.wait() == status
