import dataclasses
import json
import math
import socket
import sys
from pathlib import Path

import pytest

from outrider import LLM, Result, SamplingParams
from outrider.cli import output
from tests.cli.process import DIRECT, only
from tests.support import GREETING, TINY
from tests.support.systems import not_on_windows, only_on_windows

ENDLESS = ("--raw", "--ignore-eos", "--threads", "1")


def test_the_answer_goes_to_stdout_and_the_rest_to_stderr(cli):
    status, out, err = cli("run", TINY, "Hello", *DIRECT, "--seed", "7")
    assert (status, out) == (0, f"{GREETING}\n")
    summary, statistics = err.splitlines()
    assert "q8 weights" in summary
    assert "tokens/s" in statistics
    assert statistics.endswith("seed 7")


def test_reasoning_goes_to_stderr_and_is_dimmed_on_a_terminal(cli, spawn):
    args = "run", TINY, "Hello", "--temperature", "0"
    [result] = cli(*args, "--json").objects
    _, out, err = cli(*args)
    assert (out, err.splitlines()[1]) == (f"{GREETING}\n", result["reasoning"])
    assert "\x1b" not in err
    child = spawn(*args, terminal=["stderr"], env={"NO_COLOR": ""})
    child.read_until(b"\x1b[2m" + result["reasoning"][0].encode())
    assert child.finish()[:2] == (0, out.encode())


def test_a_schema_and_a_budget_as_flags(cli):
    flags = "--json-schema", '{"enum": [[1]]}', "--max-reasoning-tokens", "0"
    assert json.loads(cli("run", TINY, "Hello", *flags).out) == [1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_prompt_from_a_pipe(cli, encoding):
    assert cli("run", TINY, *DIRECT, stdin="Say Zürich.\r\n".encode(encoding)).out == "Zürich.\n"


def test_a_pipe_that_is_not_text(cli):
    status, _, err = cli("run", TINY, stdin=b"caf\xe9")
    assert status == 2
    assert "not valid UTF-8, at character 4" in err


def test_json_raw_and_system_match_the_python_interface(cli):
    params = SamplingParams(max_tokens=6, seed=3, logprobs=0)
    flags = "--json", "--max-tokens", "6", "--seed", "3", "--logprobs", "0"
    with LLM(TINY) as llm:
        [raw] = llm.generate("import os\n", params)
        chat = llm.chat([{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}], params)
    for expected, outcome in [
        (raw, cli("run", TINY, "--raw", *flags, stdin=b"import os\n")),
        (chat, cli("run", TINY, "Hello", "--system", "Be brief.", *flags)),
    ]:
        [found] = outcome.objects
        assert list(found) == [field.name for field in dataclasses.fields(Result)]
        assert (found["text"], found["logprobs"]) == (expected.text, expected.logprobs)


def test_json_is_strict_and_stays_on_one_line(capsys):
    output.write_json({"numbers": [(1, -math.inf), math.nan], "text": "é\x1b\x9b\u2028\ud800"})
    assert capsys.readouterr().out == '{"numbers": [[1, null], null], "text": "é\\u001b\\u009b\\u2028?"}\n'


def test_control_characters_reach_a_pipe_but_not_a_terminal(cli, spawn):
    args = "run", TINY, "x", "--raw", "--max-tokens", "2", *only("\x1b")
    assert cli(*args).out == "\x1b\x1b\n"
    assert spawn(*args, terminal=["stdout"]).read_until(b"\r\n") == rb"\x1b\x1b"


@not_on_windows("takes no encoding from the locale's variables")
def test_an_ascii_locale(spawn):
    env = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONIOENCODING": ""}
    text, as_json = (spawn("run", TINY, "Say Zürich.".encode(), *DIRECT, *more, env=env) for more in ([], ["--json"]))
    assert text.finish()[:2] == (0, b"Z\\xfcrich.\n")
    assert json.loads(as_json.finish()[1])["text"] == "Zürich."


@only_on_windows
def test_a_pipe_gets_utf8_whatever_the_code_page(spawn):
    plain, chosen = (
        spawn("run", TINY, "Say Zürich.", *DIRECT, env={"PYTHONUTF8": "0", "PYTHONIOENCODING": encoding})
        for encoding in ("", "cp850")
    )
    assert [child.finish()[:2] for child in (plain, chosen)] == [(0, b"Z\xc3\xbcrich.\n"), (0, b"Z\x81rich.\n")]


def test_a_closed_stdout_is_quiet(spawn):
    child = spawn("run", TINY, "x", *ENDLESS, *only("a"))
    child.read_until(b"aa")
    child.process.stdout.close()
    assert child.process.wait() == 141
    assert child.process.stderr.read().count(b"\n") == 1  # the start-up line


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_is_an_error(spawn):
    with Path("/dev/full").open("wb") as full:
        status, _, err = spawn("plan", TINY, stdout=full).finish()
    assert (status, err) == (2, b"Error: Cannot write the output: No space left on device.\n")


def test_ctrl_c_during_an_answer(spawn):
    child = spawn("run", TINY, "x", *ENDLESS, *only("a"))
    child.read_until(b"aa")
    child.interrupt()
    status, _, err = child.finish()
    assert (status, err.count(b"\n")) == (130, 1)


@pytest.mark.parametrize(
    "moment", ["event == 'import' and args[0] == 'typer'", "event == 'open' and str(args[0]).endswith('.safetensors')"]
)
def test_ctrl_c_during_import_and_loading(spawn, moment):
    script = (
        "import signal, sys\n"
        f"sys.addaudithook(lambda event, args: {moment} and signal.raise_signal(signal.SIGINT))\n"
        "from outrider.cli import main\n"
        "main()"
    )
    assert spawn("run", TINY, "Hello", entry=("-c", script)).finish() == (130, b"", b"")


def test_ctrl_c_during_a_download(spawn, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as hub:  # it never answers
        hub.settimeout(60)
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "no_proxy": "*",
        }
        child = spawn("run", "owner/model", "Hello", env=env)
        with hub.accept()[0]:
            child.interrupt()
            assert child.finish() == (130, b"", b"")
