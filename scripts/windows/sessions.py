"""Uses the Windows build as a user would, from outside wine. See scripts/check-windows."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import traceback
from contextlib import contextmanager
from pathlib import Path

import openai

from tests.cli.screen import Terminal
from tests.support import GREETING, SMOLLM, TINY

QUESTION = "Why is the sky blue?"
MANUAL = "To descale the kettle, boil vinegar in it and rinse it twice. " * 6 + "What do I boil?"
GREEDY = "--temperature", "0", "--max-tokens", "32", "--threads", "1"
UNIVERSAL = MANUAL, "--arithmetic", "universal", "--json", "--logprobs", "0", "--seed", "1", "--max-tokens", "16"
# The disk has a resume point before a prompt's last token, or within 16 tokens of that; see docs/cache.md.
NEAR_END, BLOCK_TOKENS = 17, 32
PIPES = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
# In a Unix terminal, wine gives a program a console.
ON_A_CONSOLE = """import fcntl, os, signal, sys, termios
fcntl.ioctl(0, termios.TIOCSCTTY)
signal.signal(signal.SIGINT, signal.SIG_DFL)
os.execvp("wine", sys.argv[1:])"""


def outrider(*args):
    return ["wine", os.environ["WINDOWS_PYTHON"], "-m", "outrider", *map(windows_form, args)]


def windows_form(argument):
    return "Z:" + str(argument).replace("/", "\\") if isinstance(argument, Path) else str(argument)


def run(*args):
    done = subprocess.run(outrider(*args), input=b"", capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode(), done.stderr.decode()


@contextmanager
def server(*args):
    """Gives its port and a client. Ctrl-C ends it."""
    with subprocess.Popen(outrider("serve", *args), **PIPES, text=True) as process:
        try:
            log = ""
            while not (found := re.search(r"Serving on (\S+:(\d+))", log)):
                line = process.stderr.readline()
                assert line, log
                log += line
            with openai.OpenAI(base_url=f"{found[1]}/v1", api_key="none", max_retries=0) as client:
                yield found[2], client
        finally:
            process.send_signal(signal.SIGINT)  # which wine makes a Ctrl-C
        assert process.wait() == 130


def check_resumed(cached_tokens, prompt_tokens):
    assert prompt_tokens % BLOCK_TOKENS > NEAR_END, "whole blocks alone would pass: change the prompt's length"
    assert prompt_tokens - NEAR_END <= cached_tokens < prompt_tokens, (cached_tokens, prompt_tokens)


def prepare(folder):
    """Downloads the model, and has this system's build answer and fill a cache."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    command = [sys.executable, "-m", "outrider", "run", SMOLLM, *UNIVERSAL, "--cache-dir", folder / "from-linux"]
    env = os.environ | {"OUTRIDER_WEIGHT_CACHE": "off"}
    (folder / "answer.json").write_bytes(subprocess.check_output(command, env=env))


def the_first_example_answers_and_starts_again_from_its_packed_weights(folder):
    answer, _ = run("run", SMOLLM, QUESTION, *GREEDY)
    assert re.search("light|scatter", answer), answer
    [entry] = (folder / "weights").iterdir()
    with entry.open("rb") as packed:
        again, notes = run("run", SMOLLM, QUESTION, *GREEDY)
        assert os.path.samestat(os.fstat(packed.fileno()), entry.stat())
    assert (again, len(notes.splitlines())) == (answer, 2), notes


def a_server_chats_and_its_cache_survives_a_restart(folder):
    answers, hits, port = [], [], 0
    for _ in range(2):
        with server(SMOLLM, *GREEDY, "--port", port, "--cache-dir", folder / "cache") as (port, client):
            messages, usage = [{"role": "user", "content": MANUAL}], {"include_usage": True}
            *chunks, last = client.chat.completions.create(
                model="any", messages=messages, stream=True, stream_options=usage
            )
        answers.append("".join(chunk.choices[0].delta.content or "" for chunk in chunks))
        hits.append(last.usage.prompt_tokens_details.cached_tokens)
    assert "vinegar" in answers[0] == answers[1], answers
    assert hits[0] == 0, hits
    check_resumed(hits[1], last.usage.prompt_tokens)


def universal_arithmetic_gives_linuxs_bits_and_hits_its_cache(folder):
    expected = json.loads((folder / "answer.json").read_bytes())
    cold, warm = (
        json.loads(run("run", SMOLLM, *UNIVERSAL, "--threads", "1", *flags)[0])
        for flags in ([], ["--cache-dir", folder / "from-linux"])
    )
    for result in (cold, warm):
        assert (result["token_ids"], result["logprobs"]) == (expected["token_ids"], expected["logprobs"]), result
    assert cold["stats"]["cached_tokens"] == 0, cold
    check_resumed(warm["stats"]["cached_tokens"], warm["stats"]["prompt_tokens"])


def a_console_takes_unicode_and_ctrl_c_stops_only_the_answer(folder):
    flags = "--temperature", "0", "--threads", "1", "--chat-template-kwargs", '{"enable_thinking": false}'
    env = {"OUTRIDER_HISTORY": "off", "PYTHONUTF8": "0"}
    with Terminal(*outrider("run", TINY, *flags), env=env, code=ON_A_CONSOLE) as terminal:
        terminal.wait_for_prompt()
        terminal.press("Say Zürich.\r")
        terminal.wait_for(lambda text: re.search(r"\nZürich\.\n(?s:.*)tokens/s", text))
    endless = "--raw", "--ignore-eos", "--threads", "1", "--logit-bias", "97=1000"
    with Terminal(*outrider("run", TINY, *endless), env=env, code=ON_A_CONSOLE) as terminal:
        before = terminal.wait_for_prompt()
        terminal.press("x\r")
        terminal.wait_for(lambda text: len(text) > len(before) + 100)
        terminal.press("\x03")
        assert "Traceback" not in terminal.wait_for_prompt(before)
        terminal.press("/exit\r")
        assert terminal.process.wait() == 0


def a_pipe_gets_utf8_and_bare_line_ends(folder):
    answer, _ = run("run", TINY, "Hello", *GREEDY, "--chat-template-kwargs", '{"enable_thinking": false}')
    assert answer == f"{GREETING}\n", answer


def passes(session, folder):
    title = session.__name__.replace("_", " ")
    try:
        session(folder)
    except Exception:
        print(f"FAILED: {title}\n{traceback.format_exc()}", flush=True)
        return False
    print(f"ok: {title}", flush=True)
    return True


SESSIONS = (
    the_first_example_answers_and_starts_again_from_its_packed_weights,
    a_server_chats_and_its_cache_survives_a_restart,
    universal_arithmetic_gives_linuxs_bits_and_hits_its_cache,
    a_pipe_gets_utf8_and_bare_line_ends,
    a_console_takes_unicode_and_ctrl_c_stops_only_the_answer,
)

if __name__ == "__main__":
    work = Path(sys.argv[-1])
    if sys.argv[1] == "--prepare":
        prepare(work)
    else:
        os.environ["OUTRIDER_WEIGHT_CACHE"] = windows_form(work / "weights")
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job's children would ignore it
        chosen = [session for session in SESSIONS if re.search(os.environ.get("SESSIONS", ""), session.__name__)]
        if not chosen:
            sys.exit(f"SESSIONS matches none of: {', '.join(session.__name__ for session in SESSIONS)}")
        sys.exit(sum(not passes(session, work) for session in chosen))
