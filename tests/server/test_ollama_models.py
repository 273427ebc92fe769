"""Ollama's client against a server with several models: names, `keep_alive`, and requests that only load."""

import shutil
from datetime import UTC, datetime, timedelta

import ollama
import pytest

from outrider.cli.serve import _open_models
from outrider.cli.serve_several import open_pool
from outrider.loading.card import ModelCard
from outrider.options import EngineOptions
from outrider.sampling import SamplingParams
from outrider.server.options import ServerOptions
from tests.server.running import listening, user, wait_until
from tests.server.test_ollama import GREEDY, client_of
from tests.support import GREETING, TINY
from tests.support.pooling_models import write_embedder


@pytest.fixture
def client(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(TINY, tmp_path / "tiny")
    write_embedder(tmp_path / "embedder")
    settings, options = ServerOptions(port=0, drain_seconds=0), EngineOptions(threads=1, max_context=128)
    with (
        open_pool(["tiny", "embedder"], options, settings, SamplingParams()) as pool,
        listening(pool, settings) as server,
        client_of(server) as client,
    ):
        yield client


def hours_left(client):
    now = datetime.now(UTC)
    return {model.name: round((model.expires_at - now) / timedelta(hours=1)) for model in client.ps().models}


def test_models_are_listed_and_shown_without_loading(client):
    assert [model.model for model in client.list().models] == ["tiny:latest", "embedder:latest"]
    assert len({model.digest for model in client.list().models}) == 2
    assert client.show("tiny:latest").parameters == "num_ctx 128"
    assert client.show("embedder").capabilities == ["embedding"]
    for ask in (client.show, client.chat, client.generate, client.embed, client.embeddings):
        with pytest.raises(ollama.ResponseError, match=r"'llama3' was not found.*404"):
            ask("llama3")
    assert not client.ps().models


@pytest.mark.parametrize("idle_minutes", [None, 10])
def test_a_model_is_shown_as_it_is_served(tmp_path, idle_minutes):
    base = shutil.copytree(TINY, tmp_path / "base")
    template = (base / "chat_template.jinja").rename(tmp_path / "chat.jinja")
    settings = ServerOptions(port=0, drain_seconds=0, idle_minutes=idle_minutes)
    options = EngineOptions(threads=1, max_context=128, chat_template=template)
    with (
        _open_models([str(base)], options, settings, SamplingParams()) as models,
        listening(models, settings) as server,
        client_of(server) as client,
    ):
        if idle_minutes is None:  # it is loaded for good, and needs its files no more
            shutil.rmtree(base)
        assert client.show("any").capabilities == ["completion", "tools", "thinking"]
        assert client.generate("any", "Hello", options=GREEDY).response == GREETING


def test_a_model_sees_only_with_its_tower():
    assert ModelCard(capabilities=("completion", "vision")).with_vision(False).capabilities == ("completion",)
    assert ModelCard().with_vision(True).capabilities == ("completion", "vision")


def test_keep_alive_decides_how_long_a_model_stays(client):
    loaded = client.generate("tiny:latest", keep_alive="2h")
    assert (loaded.done, loaded.done_reason, loaded.response, loaded.model) == (True, "load", "", "tiny:latest")
    embedded = client.embed("embedder", "Hi", keep_alive=5 * 3600)
    assert (len(embedded.embeddings), 1 < embedded.load_duration < embedded.total_duration) == (1, True)
    assert list(hours_left(client).items()) == [("embedder:latest", 5), ("tiny:latest", 2)]

    [line] = client.chat("tiny", keep_alive=-1, stream=True)
    assert (line.done_reason, line.message.role) == ("load", "assistant")
    assert hours_left(client)["tiny:latest"] > 1_000_000

    assert client.chat("tiny", keep_alive=0).done_reason == "unload"
    assert client.embed("embedder", keep_alive="0s").embeddings == []
    assert not client.ps().models

    assert client.chat("tiny", user("Hello"), options=GREEDY, keep_alive=0).message.content == GREETING
    wait_until(lambda: not client.ps().models)
