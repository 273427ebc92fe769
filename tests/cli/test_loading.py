"""Each way in opens its checkpoint once, and builds its tokenizer at most once."""

from collections import Counter

import pytest

from outrider import LLM, SamplingParams
from outrider.checkpoints import files
from outrider.server.listener import Server
from outrider.text import Tokenizer
from tests.support import TINY
from tests.support.chats import user

ONE_TOKEN = "--max-tokens", 1, "--stop", "x"


@pytest.fixture
def opened(monkeypatch):
    """Counts the readings of config.json, and the tokenizers that are built."""
    counts, read_text, load = Counter(), files.read_text, Tokenizer.load

    def counted_read(path):
        counts["config"] += path.name == "config.json"
        return read_text(path)

    def counted_load(checkpoint):
        counts["tokenizer"] += 1
        return load(checkpoint)

    monkeypatch.setattr(files, "read_text", counted_read)
    monkeypatch.setattr(Tokenizer, "load", counted_load)
    return counts


@pytest.mark.parametrize(
    ("args", "tokenizers"),
    [
        (["run", "Hi", *ONE_TOKEN], 1),
        (["batch", "-", *ONE_TOKEN], 1),
        (["serve", "--port", 0], 1),
        (["plan"], 0),
        (["bench", "--rows", "decode,speculation", "--repeats", 1], 1),  # these rows load the weights twice
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_a_command(cli, opened, monkeypatch, args, tokenizers):
    monkeypatch.setattr(Server, "serve_until_stopped", lambda server: None)
    monkeypatch.setattr("outrider.cli.serve.signal.signal", lambda *_: None)
    assert cli(args[0], TINY, *args[1:], "--threads", 1, stdin=b'{"prompt": "Hi"}').status == 0
    assert opened == Counter(config=1, tokenizer=tokenizers)


def test_a_chat_on_a_terminal(cli, opened, monkeypatch):
    monkeypatch.setattr("outrider.cli.run._is_terminal", lambda: True)
    outcome = cli("run", TINY, *ONE_TOKEN, "--threads", 1, stdin=b"Hi\nAgain\n")
    assert (outcome.status, outcome.err.count("prompt: ")) == (0, 2)
    assert opened == Counter(config=1, tokenizer=1)


def test_a_draft_model_is_a_second_checkpoint(cli, opened):
    assert cli("run", TINY, "Hi", *ONE_TOKEN, "--threads", 1, "--draft-model", TINY).status == 0
    assert opened == Counter(config=2, tokenizer=2)


def test_the_library(opened):
    with LLM(TINY, threads=1) as llm:
        llm.chat([user("Hi")], SamplingParams(max_tokens=1))
    assert opened == Counter(config=1, tokenizer=1)
