import io
import logging
import sys

import pytest

from outrider import LLM, OutriderError, SamplingParams
from outrider.loading import Progress
from tests.checkpoints.conftest import hub  # noqa: F401
from tests.checkpoints.fake_hub import REPO
from tests.support import TINY

SHORT = SamplingParams(max_tokens=3, seed=0)
HIDE_CURSOR, SHOW_CURSOR = "\x1b[?25l", "\x1b[?25h"


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def open_terminal(monkeypatch):
    """A function, as pytest replaces stderr between a test's fixtures and its body."""
    monkeypatch.setenv("TERM", "xterm")
    for name in ("TTY_COMPATIBLE", "TTY_INTERACTIVE", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)
    return lambda: monkeypatch.setattr(sys, "stderr", Terminal()) or sys.stderr


def test_a_terminal_gets_bars_for_loading_and_batches(open_terminal):
    terminal = open_terminal()
    with LLM(TINY, threads=1) as llm:
        llm.generate("a", SHORT)
        assert "Loading" in terminal.getvalue()
        assert "Generating" not in terminal.getvalue()
        llm.generate(["a", "b", "c"], SHORT)
    assert "0/3" in terminal.getvalue()
    assert "Downloading" not in terminal.getvalue()
    assert terminal.getvalue().count(HIDE_CURSOR) == terminal.getvalue().count(SHOW_CURSOR) == 2
    assert sys.stderr is terminal


def test_bars_can_be_turned_off(open_terminal):
    terminal = open_terminal()
    with LLM(TINY, threads=1, progress=False) as llm:
        llm.generate(["a", "b"], SHORT)
    assert terminal.getvalue() == ""


def test_with_no_terminal_nothing_is_printed_and_the_start_up_line_is_logged(capfd, caplog):
    with caplog.at_level(logging.INFO, "outrider"), LLM(TINY, threads=1, max_context=100) as llm:
        llm.generate(["a", "b"], SHORT)
    assert capfd.readouterr() == ("", "")
    assert all(fact in caplog.text for fact in ("q8 weights", "context 100", "1 thread", "iB"))


def test_an_interrupted_bar_restores_the_cursor_and_leaves_piped_output_alone(open_terminal, capsys):
    def work():
        with Progress().bar("Working") as update:
            update(1, 2)
            print("a result")
            raise KeyboardInterrupt

    terminal = open_terminal()
    with pytest.raises(KeyboardInterrupt):
        work()
    assert terminal.getvalue().rfind(SHOW_CURSOR) > terminal.getvalue().rfind(HIDE_CURSOR) >= 0
    assert capsys.readouterr().out == "a result\n"


def test_a_model_is_downloaded_with_a_bar_and_then_runs_with_no_network(hub, open_terminal):  # noqa: F811
    def greet():
        with LLM(REPO, threads=1) as llm:
            return llm.chat([{"role": "user", "content": "Hello"}], SamplingParams(temperature=0)).text

    hub.files = {path.name: path.read_bytes() for path in TINY.iterdir()}
    with pytest.raises(OutriderError, match="owner/absent is neither a folder nor a Hugging Face repo"):
        LLM("owner/absent")
    with pytest.raises(OutriderError, match="would fit"):
        LLM(REPO, memory="1MiB")
    assert "model.safetensors" not in hub.downloads

    terminal = open_terminal()
    assert greet().endswith("How can I help?")
    assert "Downloading" in terminal.getvalue()
    assert terminal.getvalue().rindex("Downloading") < terminal.getvalue().index("Loading")
    hub.stop()
    assert greet().endswith("How can I help?")
