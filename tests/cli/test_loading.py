import pytest

from outrider.text import Tokenizer
from tests.support import TINY


@pytest.mark.parametrize("command", ["run", "batch"])
def test_the_tokenizer_is_built_once(cli, monkeypatch, command):
    loads, load = [], Tokenizer.load
    monkeypatch.setattr(Tokenizer, "load", lambda checkpoint: loads.append(checkpoint) or load(checkpoint))
    outcome = cli(command, TINY, "-", "--max-tokens", 1, "--threads", 1, "--stop", "x", stdin=b'{"prompt": "Hi"}')
    assert (outcome.status, len(loads)) == (0, 1)
