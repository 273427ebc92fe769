"""No client harms another, and those that are refused or leave are accounted for."""

import json
import logging
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import Mock

import httpx2
import pytest

from outrider.server import worker
from outrider.server.protocols.chat_events import ChatEncoder
from outrider.server.protocols.encoding import encode, encode_in_parts
from outrider.server.stalls import StallWatch
from outrider.service import Generation
from tests.server.running import ENDLESS, events, held, send_raw, serving, user, wait_until
from tests.support.systems import BODY_LEVELS

CHAT = "/v1/chat/completions"
SHORT = {"messages": user("Hi"), "max_tokens": 2}
BIG = SHORT | {"n": 3, "max_tokens": 100, "ignore_eos": True, "logprobs": True, "top_logprobs": 20, "seed": 1}


@pytest.fixture(scope="module")
def impatient(service):
    with serving(service, stall_seconds=1, max_queue=0) as clients:
        yield clients


def logprobs(response):
    """Each choice's, from a whole reply or a stream."""
    is_stream = "event-stream" in response.headers["content-type"]
    found = {}
    for part in events(response)[:-1] if is_stream else [response.json()]:
        for choice in part["choices"]:
            found.setdefault(choice["index"], []).extend((choice["logprobs"] or {"content": []})["content"])
    return found


@pytest.mark.parametrize(
    ("owner", "method", "streams"),
    [(Generation, "_spell", False), (ChatEncoder, "whole", False), (ChatEncoder, "_logprobs", True)],
)
def test_others_are_served_while_a_big_reply_is_written(server, monkeypatch, owner, method, streams):
    expected = logprobs(server.http.post(CHAT, json=BIG))
    assert [len(entries) for entries in expected.values()] == [100] * 3
    monkeypatch.setattr("outrider.server.offload._MOST_INLINE_ENTRIES", 20)  # a stream's pieces vary in size
    monkeypatch.setattr("outrider.server.response._SLICE_BYTES", 1000)
    monkeypatch.setattr("outrider.server.response.KEEP_ALIVE_SECONDS", 0.002)
    with ThreadPoolExecutor() as pool:
        with held(monkeypatch, owner, method) as entered:
            big = pool.submit(server.http.post, CHAT, json=BIG | {"stream": streams})
            assert entered.wait(60)
            assert server.http.get("/health").is_success
            assert server.http.post("/v1/completions", json={"prompt": "def", "max_tokens": 2}).is_success
        assert logprobs(big.result()) == expected


def test_encoding_in_parts_changes_no_byte():
    value = {"a": [{"b": [1.5, "é"]}, None], "c": [], "d": {"e": float("inf")}}
    assert encode_in_parts(value) == encode(value) == '{"a":[{"b":[1.5,"é"]},null],"c":[],"d":{"e":null}}'.encode()


def test_a_reader_that_stalls_loses_its_place(impatient, caplog):
    with send_raw(impatient, ENDLESS | {"stream": True, "n": 128, "logprobs": 20}):
        wait_until(lambda: impatient.metric("running_sequences"))
        assert impatient.http.post(CHAT, json=SHORT).status_code == 429
        wait_until(lambda: impatient.metric("requests_total", status="499"))
        assert impatient.http.post(CHAT, json=SHORT).is_success
    assert "stopped reading" in caplog.text
    impatient.wait_until_idle()


def test_a_request_whose_client_has_left_is_prepared_no_further(service, monkeypatch):
    monkeypatch.setattr(service, "_generation", prepared := Mock(wraps=service._generation))
    monkeypatch.setattr(worker, "ThreadPoolExecutor", lambda *_: pool)
    with (
        ThreadPoolExecutor(1) as pool,
        serving(service) as server,
        held(monkeypatch, service, "_generation") as entered,
    ):
        with send_raw(server, ENDLESS | {"n": 128}):
            assert entered.wait(60)
        wait_until(lambda: server.metric("requests_total", status="499"))
    assert prepared.call_count == 1


@pytest.mark.parametrize("is_reused", [False, True])
@pytest.mark.parametrize(
    ("sent", "answer"),
    [
        (b"POST /tokenize HTTP/1.1\r\nHost: loc", b""),
        (b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{", b"--stall-seconds is 1."),
    ],
)
def test_a_sender_that_stalls_is_dropped(impatient, sent, answer, is_reused):
    with (
        socket.create_connection(("127.0.0.1", httpx2.URL(impatient.url).port), timeout=120) as connection,
        connection.makefile("rb") as reply,
    ):
        if is_reused:
            connection.sendall(b"HEAD /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert b"200" in b"".join(iter(reply.readline, b"\r\n"))
        connection.sendall(sent)
        received = reply.read()  # it ends only when the server closes
    assert answer in received if answer else not received


def test_only_a_client_that_makes_no_progress_has_stalled():
    def connection(unsent, **cycle):
        transport = SimpleNamespace(get_write_buffer_size=iter(unsent).__next__)
        fields = {"transport": transport, "cycle": SimpleNamespace(**cycle), "timeout_keep_alive_task": None}
        return type("Connection", (), fields)()

    slow, stalled = (connection(sizes, response_complete=False) for sizes in ([9, 9, 8, 8], [9, 9, 9, 9]))
    queued, idle = (connection([0] * 4, response_complete=is_done) for is_done in (False, True))
    idle.timeout_keep_alive_task = object()
    watch = StallWatch(30)
    assert [watch.find([slow, stalled, queued, idle], now) for now in (0, 29, 30, 59)] == [[], [], [stalled], [stalled]]


@pytest.mark.parametrize(
    ("route", "field"),
    [
        ("/v1/completions", "prompt"),
        (CHAT, "messages"),
        ("/v1/responses", "input"),
        ("/v1/messages", "messages"),
        ("/v1/messages/count_tokens", "messages"),
        ("/tokenize", "prompt"),
        ("/tokenize", "messages"),
    ],
)
def test_every_route_refuses_a_huge_text_from_its_beginning(server, monkeypatch, route, field):
    monkeypatch.setattr(worker, "MOST_COUNTED_TOKENS", 40_000)
    text = "👋" * 500_000
    response = server.http.post(route, json={field: user(text) if field == "messages" else text, "max_tokens": 1})
    assert response.status_code == 400
    message = response.json()["error"]["message"]
    assert ("prompt is too long: " if "messages" in route else "maximum context length is 32768 tokens") in message
    assert 32768 < int(message.partition("has over ")[2].split()[0]) < 60_000


def test_a_text_that_does_not_fit_is_still_counted(server, service):
    text = "👋" * 70_000
    counted = server.http.post("/tokenize", json={"prompt": text}).json()
    assert counted["tokens"] == service.prompts.tokenizer.encode(text)
    assert counted["count"] > counted["max_model_len"]


def test_a_huge_text_that_the_template_drops_is_no_overflow(server):
    messages = [*user("Hi"), {"role": "assistant", "content": "Yes", "reasoning_content": "👋" * 500_000}, *user("Go")]
    assert server.http.post(CHAT, json=SHORT | {"messages": messages}).is_success


def test_each_refusal_is_logged_and_counted_once(service, caplog):
    caplog.set_level(logging.INFO, "outrider")
    with serving(service) as server:
        server.http.post(CHAT, json={"messages": "private"})
        server.http.post(CHAT, json=SHORT | {"regex": "(private"})
        server.http.post("/tokenize", content="private")
        server.http.post(CHAT, json=SHORT, headers={"origin": "http://private.example"})
        server.http.get("/private")
        cases = [(CHAT, "400"), ("/tokenize", "400"), (CHAT, "403"), ("other", "404")]
        assert [server.metric("requests_total", route=route, status=status) for route, status in cases] == [2, 1, 1, 1]
        assert server.metric("requests_total") == 5
    lines = [record.getMessage() for record in caplog.records if record.name.startswith("outrider")]
    assert sorted(tuple(line.split()[:2]) for line in lines) == sorted([*cases, cases[0]])
    assert "private" not in "".join(lines)


@pytest.mark.parametrize("streams", [False, True])
def test_cancelled_tokens_are_logged_and_counted(service, caplog, streams):
    caplog.set_level(logging.INFO, "outrider")
    with serving(service) as server:
        with send_raw(server, ENDLESS | {"stream": streams}):
            wait_until(lambda: server.metric("kv_blocks_used") > 2)
        wait_until(lambda: server.metric("requests_total", status="499"))
        count = server.metric("cancelled_tokens_total")
        assert 32 < count == server.metric("cancelled_tokens_total")
        assert f"cancelled after {count:.0f} new tokens" in caplog.text


@pytest.mark.parametrize("levels", [BODY_LEVELS + 2, 500, 100_000])
def test_a_body_that_is_nested_too_deeply(server, levels):
    response = server.http.post(CHAT, content="[" * levels + "]" * levels)
    assert response.json()["error"]["message"] == f"The body is nested more than {BODY_LEVELS} levels deep."


def test_a_body_at_the_limit_of_nesting(server):
    levels = BODY_LEVELS - 1
    assert server.http.post(CHAT, json=SHORT | {"unknown": json.loads("[" * levels + "]" * levels)}).is_success
