"""Real servers on loopback: on a thread of this process, or as the command."""

import json
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import anthropic
import httpx2
import openai
from prometheus_client.parser import text_string_to_metric_families

from outrider.loading.card import read_card
from outrider.models import open_checkpoint
from outrider.sampling import SamplingParams
from outrider.server.defaults import Defaults
from outrider.server.listener import Server, bind, url_of
from outrider.server.options import ServerOptions
from outrider.server.pooling_worker import open_worker
from outrider.server.served import OneModel
from tests.support import TINY
from tests.support.systems import OWN_CONSOLE

WEATHER = {
    "name": "get_weather",
    "description": "Get the forecast.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
        "required": ["city", "days"],
    },
}
ASK_WEATHER = "Weather in Zürich for 3 days?"
ENDLESS = {"prompt": "def", "max_tokens": 30000, "ignore_eos": True}
_PATIENCE_SECONDS = 120  # only so that a hang ends


def user(text):
    return [{"role": "user", "content": text}]


def wait_until(condition):
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def events(response):
    return [line[6:] if line == "data: [DONE]" else json.loads(line[6:]) for line in lines(response, "data: ")]


def lines(response, prefix):
    return [line for line in response.text.splitlines() if line.startswith(prefix)]


@contextmanager
def held(monkeypatch, owner, method):
    """Whoever calls the method waits there until the block ends. Gives an event that says somebody does."""
    entered, released, original = threading.Event(), threading.Event(), getattr(owner, method)

    def wait(*args, **kwargs):
        entered.set()
        released.wait()
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, method, wait)
    try:
        yield entered
    finally:
        released.set()


def send_raw(server, body):
    connection = socket.create_connection(("127.0.0.1", httpx2.URL(server.url).port))
    data = json.dumps(body).encode()
    connection.sendall(
        b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(data) + data
    )
    return connection


class Clients:
    """The official ones check every answer and event against their types."""

    def __init__(self, url):
        self.url = url
        self.http = httpx2.Client(base_url=url, timeout=_PATIENCE_SECONDS, trust_env=False)
        how = {"api_key": "key", "max_retries": 0, "http_client": self.http, "_strict_response_validation": True}
        self.openai = openai.OpenAI(base_url=f"{url}/v1", **how)
        self.anthropic = anthropic.Anthropic(base_url=url, **how)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == f"outrider_{name}"]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def wait_until_idle(self):
        wait_until(lambda: not self.metric("running_sequences") + self.metric("waiting_sequences"))


@contextmanager
def serving(service, template_kwargs=None, params=None, **settings):
    """The service outlives it."""
    options = ServerOptions(port=0, drain_seconds=0, **settings)
    worker = open_worker(service)
    worker.close = lambda: None
    one = OneModel(worker, options.served_model_name, read_card(open_checkpoint(service.name)))
    with listening(one, options, template_kwargs, params) as clients:
        yield clients


@contextmanager
def listening(models, options, template_kwargs=None, params=None):
    with bind(options) as listener:
        server = Server(listener, models, options, Defaults(template_kwargs or {}, params or SamplingParams()))
        clients = Clients(url_of(listener))
        thread = threading.Thread(target=server.serve_until_stopped)
        thread.start()
        try:
            with clients.http:
                yield clients
        finally:
            server.handle_exit(signal.SIGTERM, None)
            thread.join()


@contextmanager
def command(*args, model=TINY):
    """Gives the process, whose stderr has been read up to its address, and clients."""
    line = [sys.executable, "-m", "outrider", "serve", str(model), "--port=0", *map(str, args)]
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
    process = subprocess.Popen(line, stderr=subprocess.PIPE, encoding="utf-8", **OWN_CONSOLE)
    signal.signal(signal.SIGINT, inherited)
    with process:
        try:
            log = ""
            while not (found := re.search(r"Serving on (\S+)", log)):
                log += process.stderr.readline() or sys.exit(log)
            clients = Clients(found[1])
            clients.start_log = log
            with clients.http:
                yield process, clients
        finally:
            process.terminate()
