"""`outrider launch`, with stand-ins for the agents. scripts/check-agents runs the real ones."""

import hashlib
import json
import os
import re
import shutil
import signal
import socket
import sys
import tempfile
from urllib.parse import urlsplit

import psutil
import pytest

from outrider import host
from outrider.cli.launch_agents import AGENTS
from outrider.service import Service
from tests.cli.process import DIRECT
from tests.support import GREETING, TINY
from tests.support.pooling_models import write_embedder
from tests.support.systems import IS_WINDOWS, needs_signals, set_home

SMALL = ("--threads=1", "--max-context=8192", *DIRECT)
# It finds the server where its agent would, and then does what the test asks.
STAND_IN = """
import json, os, signal, sys, tomllib, urllib.error, urllib.request
from pathlib import Path

name, arguments, env = Path(sys.argv[0]).name, sys.argv[1:], os.environ
flags = dict(argument.split("=", 1) for argument in arguments if "=" in argument)
if arguments == ["--help"]:
    sys.exit(env.get("STAND_IN_FLAGS"))
elif name == "codex":
    lines = [argument.removeprefix("--config=") for argument in arguments if argument.startswith("--config=")]
    config = tomllib.loads("\\n".join(lines))
    provider = config["model_providers"][config["model_provider"]]
    url, key, context = provider["base_url"], env[provider["env_key"]], config["model_context_window"]
elif name == "claude":
    env = json.loads(Path(arguments[arguments.index("--settings") + 1]).read_text())["env"]
    url, key = env["ANTHROPIC_BASE_URL"] + "/v1", env["ANTHROPIC_AUTH_TOKEN"]
    context = int(env["CLAUDE_CODE_MAX_CONTEXT_TOKENS"])
elif name == "aider":
    env = dict(line.split("=") for line in Path(flags["--env-file"]).read_text().split())
    facts = json.loads(Path(flags["--model-metadata-file"]).read_text())[flags["--model"]]
    url, key, context = env["OPENAI_API_BASE"], env["OPENAI_API_KEY"], facts["max_input_tokens"]
else:
    config = json.loads(env["OPENCODE_CONFIG_CONTENT"])
    provider, model = config["model"].split("/")
    options, models = (config["provider"][provider][part] for part in ("options", "models"))
    url, key, context = options["baseURL"], options["apiKey"], models[model]["limit"]["context"]


def ask(key, text="Hello"):
    body = json.dumps({"messages": [{"role": "user", "content": text}]}).encode()
    request = urllib.request.Request(url + "/chat/completions", body, {"authorization": "Bearer " + key})
    try:
        return json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]
    except urllib.error.HTTPError as error:
        return error.code


def report():
    facts = {"url": url, "key": key, "context": context, "arguments": arguments, "no_proxy": os.environ["no_proxy"]}
    print(json.dumps(facts | {"answer": ask(key), "stranger": ask("guess")}), flush=True)

"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes a stand-in the only agent on the PATH."""
    (folder := tmp_path / "bin with spaces").mkdir()
    monkeypatch.setenv("PATH", str(folder))

    def install(name, work="report()"):
        if IS_WINDOWS:  # a batch file, as npm makes
            (folder / f"{name}.cmd").write_text(f'@"{sys.executable}" -IS "%~dp0{name}" %*\n')
        (folder / name).write_text(f"#!{sys.executable} -IS\n{STAND_IN}{work}\n")
        (folder / name).chmod(0o755)
        return folder / name

    return install


def hashed(folder):
    return {path: path.is_file() and hashlib.sha256(path.read_bytes()).digest() for path in folder.rglob("*")}


def assert_stopped(url):
    with socket.socket() as probe:  # only a port that nobody listens on can be bound
        host.allow_restart(probe)
        probe.bind(("127.0.0.1", urlsplit(url).port))
        probe.listen()


@pytest.mark.parametrize("agent", AGENTS)
def test_an_agent_gets_a_server_for_one_run_and_no_file_changes(cli, install, agent, tmp_path, monkeypatch):
    home = tmp_path / "home"
    for name in (".codex/config.toml", ".claude/settings.json", ".aider.conf.yml", ".config/opencode/opencode.json"):
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text("the user's own")
    (home / "tmp").mkdir()
    set_home(monkeypatch, home)
    monkeypatch.setenv("no_proxy", "intranet.example")
    monkeypatch.setattr(tempfile, "tempdir", str(home / "tmp"))
    monkeypatch.chdir(home)
    install(agent, "report(); sys.exit(7)")
    before, environment, typed = hashed(home), dict(os.environ), ["--help", "--", "two words; $(id)", "", "--log"]
    outcome = cli("launch", agent, TINY, *SMALL, "--", *typed)
    [seen] = outcome.objects
    assert (outcome.status, seen["answer"], seen["stranger"], seen["context"]) == (7, GREETING, 401, 8192)
    assert seen["arguments"][-len(typed) :] == typed
    assert seen["key"] not in str(seen["arguments"]) + outcome.err
    assert seen["no_proxy"] == "intranet.example,127.0.0.1"
    assert "/v1/chat/completions" not in outcome.err
    assert ("Warning: the context is 8,192" in outcome.err) == (agent != "aider")
    assert (hashed(home), dict(os.environ)) == (before, environment)
    assert_stopped(seen["url"])


def test_a_second_run_has_a_new_key_and_the_first_one_s_cache_and_log(cli, install, tmp_path):
    install("aider", "report(); ask(key, 'word ' * 500); os.kill(os.getpid(), 9)")
    flags = "--log", tmp_path / "log", "--cache-dir", tmp_path / "cache", "--max-tokens=1"
    first, second = (cli("launch", "aider", TINY, *SMALL, *flags) for _ in range(2))
    assert first.status == second.status == (9 if IS_WINDOWS else 128 + 9)
    assert first.objects[0]["key"] != second.objects[0]["key"]
    _, cold, _, warm = map(int, re.findall(r"(\d+) cached", (tmp_path / "log").read_text()))
    assert cold < 32 < 400 < warm


@needs_signals
def test_ctrl_c_is_the_agent_s_and_sigterm_ends_both(spawn, install):
    waits = """
awaited = [signal.SIGINT, signal.SIGQUIT, signal.SIGTERM]
assert signal.SIG_IGN not in map(signal.getsignal, awaited[::2])
signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
report()
while signal.sigwait(awaited) != signal.SIGTERM:
    report()
report()
sys.exit(3)"""
    install("codex", waits)
    child = spawn("launch", "codex", str(TINY), *SMALL, start_new_session=True)
    url = json.loads(child.read_until(b"\n"))["url"]
    [agent] = psutil.Process(child.process.pid).children()
    for _ in range(2):
        os.killpg(child.process.pid, signal.SIGINT)  # as a terminal does
        assert json.loads(child.read_until(b"\n"))["answer"] == GREETING
    child.process.terminate()
    status, out, err = child.finish()
    assert (status, json.loads(out)["answer"], agent.is_running()) == (3, GREETING, False)
    assert b"Traceback" not in err
    assert_stopped(url)


@needs_signals
def test_a_second_sigterm_kills_an_agent_that_stays(cli, install):
    stays = """
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
while True:
    os.kill(os.getppid(), signal.SIGTERM)
    signal.sigwait([signal.SIGTERM])"""
    install("codex", stays)
    handler = signal.getsignal(signal.SIGTERM)
    assert cli("launch", "codex", TINY, *SMALL).status == 128 + signal.SIGKILL
    assert signal.getsignal(signal.SIGTERM) == handler


def test_a_late_ctrl_c_does_not_cut_the_server_s_end_short(cli, install, monkeypatch):
    closed, close = [], Service.close

    def interrupted(service):
        if not closed:
            signal.raise_signal(signal.SIGINT)
        close(service)
        closed.append(service)

    monkeypatch.setattr(Service, "close", interrupted)
    install("codex", "sys.exit(5)")
    assert (cli("launch", "codex", TINY, *SMALL).status, bool(closed)) == (5, True)


def test_mistakes_are_said_before_the_model_loads(cli, install, weightless, tmp_path):
    def error(*args):
        outcome = cli("launch", *args)
        assert (outcome.status, outcome.out, outcome.err.count("\n")) == (2, "", 1), outcome
        return outcome.err

    assert "Choose one of: codex, claude, aider, opencode." in error("cursor", weightless)
    assert "Claude Code was not found: there is no `claude` on the PATH" in error("claude", weightless)
    install("claude")
    assert "Cannot write the log" in error("claude", weightless, "--log", tmp_path / "no" / "log")
    assert "is not a chat model" in error("claude", write_embedder(tmp_path / "embedder"))
    assert "No such option" in error("claude", weightless, "--print")


def test_an_agent_that_cannot_start_is_named(cli, install):
    program = install("codex")
    program = program.with_suffix(".exe") if IS_WINDOWS else program
    program.write_text("#!/no/such/interpreter\n")
    outcome = cli("launch", "codex", TINY, *SMALL)
    assert (outcome.status, f"Cannot start {program}" in outcome.err) == (2, True)


def test_opencode_2_is_kept_from_its_background_server(cli, install, monkeypatch):
    install("opencode")
    monkeypatch.setenv("STAND_IN_FLAGS", "--standalone --server")
    [seen] = cli("launch", "opencode", TINY, *SMALL, "--", "run", "--", "Hi").objects
    assert seen["arguments"] == ["run", "--standalone", "--", "Hi"]


def test_any_folder_s_name_is_safe_in_the_settings(cli, install, tmp_path):
    model = shutil.copytree(TINY, tmp_path / ("my 'best' modèl=1" if IS_WINDOWS else 'my "best" modèl=1'))
    install("opencode", "report(); print(json.dumps(config))")
    seen, config = cli("launch", "opencode", model, *SMALL).objects
    assert (seen["answer"], config["model"]) == (GREETING, "outrider/my-best-mod-l-1")
