import json
import re
import stat
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outrider.cli import markdown
from outrider.cli.transcript import Transcripts
from outrider.errors import RequestError
from tests.cli.process import DIRECT, only
from tests.cli.screen import Screen, Terminal
from tests.support import GREETING, TINY

UP, ALT_ENTER, CTRL_C, CTRL_D = "\x1b[A", "\x1b\r", "\x03", "\x04"


def paste(text):
    return "\x1b[200~" + text.replace("\n", "\r") + "\x1b[201~"


def prompt_tokens(screen):
    return int(re.search(r"prompt: (\d+) tokens", screen)[1])


def test_a_chat(tmp_path):
    env, chat = {"OUTRIDER_HISTORY": str(tmp_path / "state/history")}, tmp_path / "my chat.jsonl"
    flags = *DIRECT, "--max-context", "160", "--max-tokens", "20", "--threads", "1"
    with Terminal("run", TINY, *flags, env=env) as terminal:
        terminal.wait_for_prompt()
        assert "/system TEXT" in terminal.enter("/help")
        assert "no command /hlep" in terminal.enter("/hlep")
        assert "nothing to save" in terminal.enter("/save")
        first = terminal.enter("Hello")
        assert GREETING in first
        assert "--max-context" in terminal.enter(paste("word " * 190))
        assert 2 * prompt_tokens(first) < prompt_tokens(terminal.enter("Hello")) < 160
        terminal.enter("/clear")
        assert prompt_tokens(terminal.enter("Hello")) == prompt_tokens(first)

        terminal.enter("/clear")
        terminal.enter("/system Be brief.")
        assert "Be brief." in terminal.enter("/system")
        assert terminal.enter(paste("/exit\n\n\tZürich") + ALT_ENTER + "end").count("prompt:") == 1
        assert "Saved" in terminal.enter(f"/save {chat}")
        system, question, answer = json.loads(chat.read_bytes())["messages"]
        assert (system["content"], question["content"]) == ("Be brief.", "/exit\n\n\tZürich\nend")
        assert answer["role"] == "assistant"
        terminal.enter("/system off")
        terminal.enter(f"/save {chat}")
        assert json.loads(chat.read_bytes())["messages"] == [question, answer]
        terminal.press(CTRL_D)
        assert terminal.process.wait() == 0
    assert stat.S_IMODE((tmp_path / "state/history").stat().st_mode) == 0o600

    # With one slot, the second answer can begin only if the first was really stopped.
    with Terminal("run", TINY, "--raw", "--max-seqs", "1", "--threads", "1", *only("z"), env=env) as terminal:
        terminal.wait_for_prompt()
        terminal.press(UP * 2)
        terminal.wait_for(lambda text: text.endswith(">>> /system off"))
        terminal.press(CTRL_C)
        terminal.wait_for_prompt()
        for _ in range(2):
            terminal.press("Hello\r")
            terminal.wait_for(lambda text: text.endswith("zzz"))
            terminal.press(CTRL_C)
            assert not re.search(r"Traceback|tokens/s|\^C", terminal.wait_for_prompt())
        terminal.press("/exit\r")
        assert terminal.process.wait() == 0
        assert terminal.has_echo


def test_a_redirected_chat_writes_only_its_answers(spawn):
    def say(line):
        child.send(line + b"\n")
        return child.read_until(b">>> ").decode(errors="replace")

    child = spawn("run", TINY, *DIRECT, terminal=["stdin", "stderr"])
    child.read_until(b">>> ")
    assert "must be text in UTF-8" in say(b"caf\xe9")
    say(b"Hello")
    child.send(b"\x04")
    assert child.finish()[:2] == (0, f"{GREETING}\n".encode())


def test_saving_writes_over_no_other_file(tmp_path):
    images = [str(tmp_path / "a.png")]
    content = [{"type": "image", "image": b"its data"}, {"type": "text", "text": "What?"}]
    messages = [{"role": "user", "content": content}, {"role": "assistant", "content": "A *circle*."}]
    path = Transcripts(images).save(str(tmp_path / "chat.md"), messages)
    expected = f"## User\n\n![](<{tmp_path / 'a.png'}>)\n\nWhat?\n\n## Assistant\n\nA *circle*.\n"
    for name, cause in [(path, "exists"), (tmp_path / "absent/chat.md", "No such file"), ("a\0", "null")]:
        with pytest.raises(RequestError, match=cause):
            Transcripts([]).save(str(name), messages[1:])
    assert path.read_text() == expected
    line = json.loads(Transcripts(images).save(str(tmp_path / "chat.jsonl"), messages).read_bytes())
    assert line["messages"][0]["content"][0]["image"] == str(tmp_path / "a.png")


def rendered(*pieces, rows=8, is_cut=False):
    """The screen after a text has come in these pieces, and all that the terminal was sent."""
    screen, sent = Screen(40, rows), []

    class Tty:
        encoding, isatty, flush, write = "utf-8", lambda: True, lambda: None, sent.append

    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"TERM": "xterm", "COLUMNS": "40", "LINES": str(rows)}.items():
            patch.setenv(name, value)
        patch.delenv("NO_COLOR", raising=False)
        patch.setattr(sys, "stdout", Tty)
        patch.setattr("rich.console.detect_legacy_windows", lambda: False)  # it would ask the tests' own console
        patch.setattr(markdown, "_LEAST_PAUSE_SECONDS", 0)
        patch.setattr(markdown, "_PAUSE_PER_DRAWING", 0)
        stream = markdown.MarkdownStream()
        for piece in pieces:
            stream.write(piece)
        before_end = len(sent)
        stream.close()
    screen.feed("".join(sent[: before_end if is_cut else None]).replace("\n", "\r\n").encode())
    return screen, "".join(sent)


def test_markdown_is_rendered_and_nothing_is_left_out():
    screen, _ = rendered("**A** vector<int> [b](http://c)\nnext\n\n```py\nif a:\n    b\n```\n\n[1]: http://d\n\n- e")
    assert screen.text == "A vector<int> b (http://c)\nnext\n\nif a:\n    b\n\n[1]: http://d\n\n • e"
    assert screen.rows[0][0].bold
    assert screen.rows[3][0].fg != screen.rows[3][3].fg
    assert rendered(f"|a|b|\n|-|-|\n|{'x' * 70}|y|")[0].text.count("x") == 70


@pytest.mark.parametrize("text", [">" * 20 + " z", "- " * 15 + "z", "|z" * 19 + "|\n" + "|-" * 19 + "|"])
def test_what_has_no_room_is_shown_as_it_was_written(text):
    assert rendered(text)[0].text == text


def test_a_formula_is_shown_as_it_was_written():
    text = "\\(\\{a\\}\\) $a*b*c$ $$\\,$$\n\\[\na \\\\\nb\n\\]"
    assert rendered(text + " $5 *or* $6 \\*")[0].text == text + " $5 or $6 *"


def test_an_answer_shows_before_it_ends():
    assert rendered("# A\n\nSome **bo", "ld** wor", is_cut=True)[0].text == "A\n\nSome bold wor"


def test_a_model_cannot_command_the_terminal():
    text = "\x1b]0;title\x07 \x9b2J &#27;[2J &#12; [a](http://b/\x1b[2J) `\x1b[2J`\n```\x1b[2J\n\x1b[2J\b\n```"
    screen, sent = rendered(*text)
    assert r"\x1b]0;title\x07" in screen.text
    ours = r"\x1b\[(?:[\d;]*m|1A|2K|\?25[hl])|[\r\n]"
    assert re.sub(ours, "", sent).isprintable()


BLOCKS = [
    "# Title",
    "Some **bold** words, which fill more than one line of the screen.",
    "1. one\n\n2. two\n   - inner",
    "```python\n" + "".join(f"x{i} = {i}\n\n" for i in range(6)) + "```",
    "| a | b |\n|---|---|\n" + "| 1 | some words that fit at first |\n" * 6 + "| a cell that makes them wrap | 2 |",
    "> quoted\n> 北京",
]


@settings(max_examples=8)
@given(st.lists(st.sampled_from(BLOCKS), min_size=2, max_size=4, unique=True), st.integers(3, 20))
def test_a_streamed_answer_ends_as_one_that_came_whole(blocks, size):
    text = "\n\n".join(blocks)
    pieces = [text[start : start + size] for start in range(0, len(text), size)]
    assert rendered(*pieces)[0].text == rendered(text, rows=99)[0].text
