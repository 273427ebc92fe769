import re

from tests.cli.process import DIRECT, only
from tests.support import GREETING, TINY

TERMINAL = ("stdin", "stdout", "stderr")


def say(child, line):
    child.send(line + b"\n")
    return child.read_until(b">>> ").decode(errors="replace")


def prompt_tokens(screen):
    return int(re.search(r"prompt: (\d+) tokens", screen)[1])


def test_a_chat_remembers_its_turns_and_survives_mistakes(spawn):
    child = spawn("run", TINY, *DIRECT, "--max-context", "128", "--max-tokens", "20", terminal=TERMINAL)
    child.read_until(b">>> ")
    first = say(child, b"Hello")
    assert GREETING in first
    assert "raise --max-context" in say(child, b"word " * 150)
    assert 2 * prompt_tokens(first) < prompt_tokens(say(child, b"Hello")) < 128
    say(child, b"/clear")
    assert prompt_tokens(say(child, b"Hello")) == prompt_tokens(first)
    child.send(b"\x04")
    assert child.finish()[0] == 0


def test_ctrl_c_goes_back_to_the_prompt(spawn):
    # With one slot, the second answer can begin only if the first was really stopped.
    child = spawn("run", TINY, "--raw", "--max-seqs", "1", "--threads", "1", *only("z"), terminal=TERMINAL)
    child.read_until(b">>> ")
    for _ in range(2):
        child.send(b"Hello\n")
        child.read_until(b"zzz")
        child.interrupt()
        screen = child.read_until(b">>> ")
        assert b"Traceback" not in screen
        assert b"tokens/s" not in screen
    child.send(b"/exit\n")
    assert child.finish()[0] == 0


def test_a_redirected_chat_writes_only_its_answers(spawn):
    child = spawn("run", TINY, *DIRECT, terminal=["stdin", "stderr"])
    child.read_until(b">>> ")
    assert "must be text in UTF-8" in say(child, b"caf\xe9")
    say(child, b"Hello")
    child.send(b"\x04")
    assert child.finish()[:2] == (0, f"{GREETING}\n".encode())
