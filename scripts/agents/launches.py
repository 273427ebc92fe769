"""What each agent must do through `outrider launch`, in a home whose settings name another provider."""

import dataclasses
import json
import re
import select
import shutil
import socket
import sys
from collections.abc import Iterator, Set
from contextlib import contextmanager
from pathlib import Path

from outrider.cli import main
from outrider.server.defaults import Defaults
from outrider.service import GenerationRequest
from scripts.agents.forcing import ANSWER, call_text, dictating
from scripts.agents.programs import COMMAND, PRINTED, TINY, Program, expect

CONTEXT = 70_000  # no agent's default. With 30,000, Claude Code compacts its history after each step
TASK = "Add 6006 and 1001."


def launch_forced(text: str) -> None:
    """The command line, with a model that writes `text`, and then ANSWER if a tool's result shows that COMMAND ran."""

    def apply(defaults: Defaults, request: GenerationRequest, given: Set[str]) -> GenerationRequest:
        [chat] = request.prompts
        results = [str(message["content"]) for message in chat.messages if message["role"] == "tool"]
        reply = text if not results else ANSWER if PRINTED in results[-1] else f"It gave {results[-1]:.200}"
        params = dataclasses.replace(request.params, json_schema=None, **dictating(reply))
        chat = dataclasses.replace(chat, template_kwargs={"enable_thinking": False})
        return dataclasses.replace(request, prompts=[chat], params=params)

    Defaults.apply = apply
    main()


def launch(program: Program, agent: str, text: str, *arguments: str) -> str:
    model = shutil.copytree(TINY, program.home / "tiny")
    config = (model / "config.json").read_text()
    (model / "config.json").write_text(re.sub(r'(?<="max_position_embeddings": )\d+', str(2 * CONTEXT), config))
    # PYTHONPATH would reach an agent that is written in Python.
    code = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import launch_forced; launch_forced({text!r})"
    flags = f"--max-context={CONTEXT}", "--max-seqs=1", "--threads=1", f"--log={program.home / 'log'}"
    try:
        return program.run(sys.executable, "-c", code, "launch", agent, model, *flags, "--", *arguments)
    finally:
        print(*(log.read_text() for log in program.home.glob("log")), end="")


@contextmanager
def own_settings(program: Program, files: dict[str, str]) -> Iterator[None]:
    """Writes a user's settings, in which URL is a port of ours. They must stay, and no request may go there."""
    with socket.create_server(("127.0.0.1", 0)) as other:
        url = f"http://127.0.0.1:{other.getsockname()[1]}"
        texts = {program.home / name: text.replace("URL/", f"{url}/") for name, text in files.items()}
        for path, text in texts.items():
            path.parent.mkdir(exist_ok=True)
            path.write_text(text)
        try:
            yield
        finally:
            expect(not select.select([other], [], [], 0)[0], "A request went to the user's own provider.")
    for path, text in texts.items():
        expect(path.read_text() == text, f"{path.name} has changed:\n{path.read_text()}")


def on_path(program: Program, binary: Path) -> None:
    (link := program.venv / "bin" / binary.name).unlink(missing_ok=True)
    link.symlink_to(binary)


def codex(program: Program) -> None:
    on_path(program, program.file("codex_cli_bin/bin/codex"))
    config = 'model = "own"\nmodel_provider = "own"\n[model_providers.own]\nname = "Own"\nbase_url = "URL/v1"\n'
    arguments = "exec", "--skip-git-repo-check", "-c", "model_reasoning_effort=low", TASK
    with own_settings(program, {".codex/config.toml": config}):
        printed = launch(program, "codex", call_text("exec_command", {"cmd": COMMAND}), *arguments)
    expect(ANSWER in printed, f"The command did not run:\n{printed}")
    [session] = program.home.glob(".codex/sessions/**/*.jsonl")
    windows = {int(number) for number in re.findall(r'"model_context_window":(\d+)', session.read_text())}
    expect(windows == {CONTEXT * 95 // 100}, f"Its context was {windows}.")  # it keeps a margin


def claude_code(program: Program) -> None:
    on_path(program, program.file("claude_agent_sdk/_bundled/claude"))
    settings = {"model": "opus", "env": {"ANTHROPIC_BASE_URL": "URL/", "ANTHROPIC_API_KEY": "own"}}
    arguments = "--allowedTools", "Bash", "--output-format=json", "--print", TASK
    with own_settings(program, {".claude/settings.json": json.dumps(settings)}):
        outcome = json.loads(launch(program, "claude", call_text("Bash", {"command": COMMAND}), *arguments))
    expect(outcome["result"] == ANSWER, f"The command did not run:\n{outcome}")
    windows = {name: usage["contextWindow"] for name, usage in outcome["modelUsage"].items()}
    expect(windows == {"tiny": CONTEXT}, f"Its models and their contexts were {windows}.")


def aider(program: Program) -> None:
    (file := program.home / "greet.py").write_text('print("Hello")\n')
    (commands := program.home / "commands").write_text("/tokens\n")
    files = {
        ".aider.conf.yml": "model: openai/own\nopenai-api-base: URL/v1\nopenai-api-key: own\n",
        ".env": "OPENAI_BASE_URL=URL/v1\nOPENAI_API_KEY=own\n",
    }
    flags = "--yes-always", "--no-git", "--no-check-update", "--no-analytics", f"--load={commands}"
    edit = 'greet.py\n```\nprint("Goodbye")\n```\n'
    with own_settings(program, files):
        printed = launch(program, "aider", edit, *flags, "--message=Say Goodbye.", "greet.py")
    expect(file.read_text() == 'print("Goodbye")\n', f"The file was not edited:\n{printed}")
    expect(f"{CONTEXT:,} tokens max context" in printed and "Warning" not in printed, f"It printed:\n{printed}")
