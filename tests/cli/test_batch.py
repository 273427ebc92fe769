import io
import json
import os
from types import SimpleNamespace

import pytest

from outrider import LLM, SamplingParams
from outrider.backends.native.model import NativeModel
from outrider.cli import reading
from outrider.cli.batch import _count_requests, in_order
from tests.cli.process import DIRECT, only
from tests.support import GREETING, TINY
from tests.support.chats import tool


def ask(text, **fields):
    return json.dumps({"messages": [{"role": "user", "content": text}], **fields}, ensure_ascii=False)


def test_a_line_may_force_a_tool_call(cli):
    line = ask("Hello", tools=[tool("ping")], tool_choice="required", parallel_tool_calls=False, temperature=0)
    [result] = cli("batch", TINY, "-", stdin=line.encode()).objects
    assert ([call["name"] for call in result["tool_calls"]], result["finish_reason"]) == (["ping"], "tool_calls")


def test_results_are_in_order_and_flags_are_defaults(cli):
    tools = [{"type": "function", "function": {"name": "get_weather"}}]
    lines = [
        '{"prompt": "import os", "max_tokens": 40}',
        '{"prompt": [5, 6, 7], "seed": 2, "max_tokens": null}',
        ask("Hello", tools=tools, chat_template_kwargs={"enable_thinking": False}),
    ]
    outcome = cli("batch", TINY, "-", "--max-tokens", "3", "--seed", "1", stdin="\n".join(lines).encode())
    with LLM(TINY) as llm:
        expected = llm.generate(
            ["import os", [5, 6, 7]], [SamplingParams(max_tokens=40, seed=1), SamplingParams(max_tokens=3, seed=2)]
        )
        messages, params = [{"role": "user", "content": "Hello"}], SamplingParams(max_tokens=3, seed=1)
        expected.append(llm.chat(messages, params, tools=tools, chat_template_kwargs={"enable_thinking": False}))
    assert outcome.status == 0
    assert [(each["token_ids"], each["seed"], each["stats"]["prompt_tokens"]) for each in outcome.objects] == [
        (each.token_ids, each.seed, each.stats.prompt_tokens) for each in expected
    ]


def test_ids_are_carried_through(cli):
    ids = [{"id": 7}, {"custom_id": "Zürich\n"}, {"id": {"set": ["a", 1]}, "custom_id": None}]
    lines = [json.dumps(each | {"prompt": prompt}) for prompt in ("x", [10**6]) for each in ids]
    objects = cli("batch", TINY, "-", "--max-tokens", "1", stdin="\n".join(lines).encode()).objects
    assert [{key: each[key] for key in ("id", "custom_id") if key in each} for each in objects] == ids * 2
    assert ["error" in each for each in objects] == [False] * 3 + [True] * 3


def test_each_bad_line_gets_an_error_and_the_rest_run(cli):
    bad = {
        b"{oops": "Invalid JSON at character 2",
        b'{"prompt": "caf\xe9"}': "not valid UTF-8",
        b"[" * 100_000: "nested too deeply",
        b'{"prompt": [' + b"9" * 5000 + b"]}": "too many digits",
        b'"text"': "one JSON object",
        b'{"promt": "x"}': "Did you mean prompt?",
        b"{}": 'either "prompt" or "messages"',
        b'{"prompt": "x", "messages": []}': "not both",
        b'{"prompt": "x", "tools": []}': 'goes with "messages"',
        b'{"prompt": "x", "top_p": NaN}': "top_p must be",
        b'{"prompt": "\\ud800"}': "lone surrogate",
        b'{"prompt": [99999]}': "out of range",
        json.dumps({"prompt": [5] * 99}).encode(): "raise --max-context",
    }
    good = ask("Hello").encode()
    outcome = cli("batch", TINY, "-", *DIRECT, "--max-context", "64", stdin=b"\n".join([good, b"", *bad, good]))
    first, *errors, last = outcome.objects
    assert (outcome.status, first["text"], last["text"]) == (1, GREETING, GREETING)
    for number, (error, expected) in enumerate(zip(errors, bad.values(), strict=True), 3):
        assert error.keys() == {"line", "error"}
        assert error["line"] == number
        assert expected in error["error"]


def test_a_failure_in_a_step_spoils_only_its_own_line(cli, monkeypatch):
    step = NativeModel.step

    def fail_on_nines(model, batch):
        if batch.chunks[0].tokens == [9, 9]:
            raise MemoryError("no room")
        return step(model, batch)

    monkeypatch.setattr(NativeModel, "step", fail_on_nines)
    lines = b'{"prompt": [9, 9]}\n{"prompt": [5]}'
    outcome = cli("batch", TINY, "-", "--max-seqs", "1", "--max-tokens", "1", stdin=lines)
    failed, result = outcome.objects
    assert (outcome.status, failed["line"], len(result["token_ids"])) == (1, 1, 1)
    assert "no room" in failed["error"]


@pytest.mark.parametrize("chunk_bytes", [1, 1 << 16])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, monkeypatch, encoding, newline, chunk_bytes):
    monkeypatch.setattr(reading, "_CHUNK_BYTES", chunk_bytes)
    path = tmp_path / "requests.jsonl"
    path.write_bytes(newline.join(["\ufeff北京 👋", "", " \t", "\ufeffa\u2028b", "last"]).encode(encoding))
    with reading.open_input(str(path)) as file:
        assert list(filter(None, reading.read_lines(file))) == [(1, "北京 👋"), (4, "a\u2028b"), (5, "last")]


def test_nul_bytes_are_not_taken_for_a_byte_order_mark(tmp_path):
    path = tmp_path / "names"
    path.write_bytes(b".\0./notes\0")
    with reading.open_input(str(path)) as file:
        assert reading.read_text(file, "It") == ".\0./notes\0"


def test_utf_16_that_is_cut_short_spoils_only_its_last_line(cli):
    data = f"{ask('Say Zürich.')}\r\n{ask('Hello')}".encode("utf-16")
    result, error = cli("batch", TINY, "-", *DIRECT, stdin=data[:-1]).objects
    assert (result["text"], error["line"]) == ("Zürich.", 2)


def test_the_window_is_filled_and_never_exceeded():
    started = []

    def start(text):
        started.append(text)
        return SimpleNamespace(has_ended=False, finish=lambda: text)

    outcomes = in_order(range(10), lambda number: start(str(number)), window=4)
    assert [(*outcome, len(started)) for outcome in outcomes] == [(n, str(n), min(n + 4, 10)) for n in range(10)]


def test_a_result_is_printed_while_the_pipe_is_still_open(spawn):
    child = spawn("batch", TINY, "-", *DIRECT)
    for city in ("Oslo", "Lima"):
        child.send(f"{ask(f'Say {city}.')}\n".encode())
        assert json.loads(child.read_until(b"\n"))["text"] == f"{city}."
    child.send(b'{"prompt": "x", "ignore_eos": true}\n')
    child.interrupt()
    status, _, err = child.finish()
    assert (status, err.count(b"\n")) == (130, 1)


def test_a_pipe_is_not_used_up_to_count_its_requests(monkeypatch):
    class WindowsPipe(io.FileIO):
        """It claims to seek, and stays where it is."""

        def seekable(self):
            return True

        def seek(self, *_):
            return 0

        tell = seek

    monkeypatch.setattr("outrider.cli.batch.Progress", lambda: SimpleNamespace(is_shown=True))
    source, sink = os.pipe()
    os.write(sink, b"{}\n")
    os.close(sink)
    with WindowsPipe(source) as pipe:
        assert (_count_requests(pipe), pipe.read()) == (0, b"{}\n")


def test_the_progress_bar_stays_out_of_the_results(spawn, tmp_path):
    path = tmp_path / "requests.jsonl"
    path.write_text('{"prompt": "x"}\n\n' * 3)
    child = spawn("batch", TINY, path, "--max-tokens", "2", *only("a"), terminal=["stderr"])
    assert b"0/3" in child.read_until(b"3 requests, 0 failed")
    status, out, _ = child.finish()
    assert (status, [json.loads(line)["text"] for line in out.splitlines()]) == (0, ["aa"] * 3)
