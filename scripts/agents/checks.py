"""What each program must do against the server. scripts/check-agents installs them, and runs this with no network."""

import argparse
import re
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from outrider import LLM
from scripts.agents import launches
from scripts.agents.forcing import ANSWER, Json, forcing
from scripts.agents.programs import (
    COMMAND,
    EMBEDDER,
    HERE,
    PORT,
    PORT_BEHIND,
    PRINTED,
    RERANKER,
    SHORT,
    SMOLLM,
    TINY,
    CheckError,
    Program,
    expect,
    serving,
)

DOCS = (HERE.parents[1] / "docs/serving.md").read_text()


def documented(program: str, language: str = "sh") -> str:
    """The block of settings under a program's heading."""
    found = re.search(rf"^### {program}\n.*?```{language}\n(.*?)```", DOCS, re.MULTILINE | re.DOTALL)
    assert found
    return found[1].strip()


def run_forced(run: Callable[[], str], tool: str, arguments: Json) -> None:
    with forcing(PORT, PORT_BEHIND, tool, arguments) as results:
        printed = run()
    expect(any(PRINTED in result for result in results), f"{tool} did not run. The results were: {results}")
    expect(ANSWER in printed, f"The turn did not end with the model's answer:\n{printed}")


def codex(program: Program) -> None:
    """With the documented model it has function tools, and with its own default a custom tool."""
    binary, config = program.file("codex_cli_bin/bin/codex"), program.home / ".codex/config.toml"
    config.parent.mkdir()

    def run() -> str:
        return program.run(binary, "exec", "--skip-git-repo-check", "Add 6006 and 1001.")

    with serving(TINY, PORT_BEHIND):
        config.write_text(documented("Codex", "toml"))
        run_forced(run, "exec_command", {"cmd": COMMAND})
        config.write_text(re.sub(r"(?m)^model = .*", "", documented("Codex", "toml")))
        run_forced(run, "exec", {"input": f"text(await tools.exec_command({{cmd: '{COMMAND}'}}))"})


def claude_code(program: Program) -> None:
    (program.home / "claude").symlink_to(program.file("claude_agent_sdk/_bundled/claude"))
    line = f"PATH=$HOME:$PATH; {documented('Claude Code')} --allowedTools Bash --print 'Add 6006 and 1001.'"
    with serving(TINY, PORT_BEHIND):
        run_forced(lambda: program.run("sh", "-c", line), "Bash", {"command": COMMAND})


def aider(program: Program) -> None:
    (file := program.home / "greet.py").write_text('print("Hello")\n')
    flags = "--yes-always --no-git --no-check-update --no-analytics --no-show-model-warnings"
    # Without the second sentence, so small a model goes on to copy the examples in Aider's prompt.
    message = "In greet.py, print Goodbye in place of Hello. Show only greet.py."
    line = f"{documented('Aider')} {flags} --message '{message}' greet.py"
    with serving(SMOLLM, PORT):
        printed = program.run("sh", "-c", line)
    expect(program.run("python", file).strip() == "Goodbye", f"The file was not edited:\n{printed}")


def library(script: str, model: str, *flags: str) -> Callable[[Program], None]:
    """The check of a library, which is a script that fails if the library does."""

    def check(program: Program) -> None:
        with serving(model, PORT, *flags):
            print(program.run("python", HERE / "clients" / script), end="")

    return check


def ollama_cli(program: Program) -> None:
    """Ollama's own command line, whose Go client is stricter than the Python one."""

    def run(*arguments: str) -> str:
        return program.run(program.venv / "bin/ollama", *arguments, OLLAMA_HOST=f"127.0.0.1:{PORT}")

    with serving(TINY, PORT, SHORT, "--threads=1", "--served-model-name=tiny"):
        for arguments, pattern in {
            ("list",): r"tiny:latest +[0-9a-f]{12} +[\d.]+ MB",
            ("ps",): r"tiny:latest .* 100% CPU +2048 +Forever",
            ("show", "tiny"): r"context length +2048 .*thinking",
            ("run", "tiny", "--think=false", "Count to 5."): r"\A1, 2, 3, 4, 5\.\s*\Z",
            ("run", "tiny", "--keepalive=1h", "Say Oslo."): r"Thinking.*done thinking.*Oslo\.",
            ("run", "tiny", "--format=json", "--hidethinking", "Hello"): r"\A\{",
            ("stop", "tiny"): r"\A\s*\Z",
        }.items():
            printed = run(*arguments)
            expect(re.search(pattern, printed, re.DOTALL), f"ollama {' '.join(arguments)} printed:\n{printed}")


CHECKS = {
    "codex": (codex, TINY),
    "claude-code": (claude_code, TINY),
    "aider": (aider, SMOLLM),
    "launch-codex": (launches.codex, TINY),
    "launch-claude-code": (launches.claude_code, TINY),
    "launch-aider": (launches.aider, TINY),
    "ollama-cli": (ollama_cli, TINY),
    "langchain-ollama": (library("langchain_ollama_loop.py", TINY, SHORT, "--served-model-name=tiny"), TINY),
    "litellm": (library("litellm_overflow.py", TINY, SHORT), TINY),
    "pydantic-ai": (library("pydantic_ai_loop.py", SMOLLM, SHORT), SMOLLM),
    "openai-agents": (library("openai_agents_loop.py", SMOLLM, SHORT), SMOLLM),
    "langchain": (library("langchain_embeddings.py", EMBEDDER, "--threads=1"), EMBEDDER),
    "llama-index": (library("llama_index_embeddings.py", EMBEDDER, "--threads=1"), EMBEDDER),
    "cohere": (library("cohere_rerank.py", RERANKER, "--threads=1"), RERANKER),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--download", action="store_true", help="Only fetch the models, while there is a network.")
    parser.add_argument("work", type=Path)
    parser.add_argument("names", nargs="+", choices=CHECKS)
    args = parser.parse_args()
    if args.download:
        for model in {CHECKS[name][1] for name in args.names}:
            LLM(model, max_context=64).close()
        return 0
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        parser.error("These programs may run only where there is no network. Use scripts/check-agents.")
    failed = []
    for name in args.names:
        print(f"== {name}", flush=True)
        try:
            with tempfile.TemporaryDirectory(dir=args.work) as home:
                CHECKS[name][0](Program(args.work / name.removeprefix("launch-"), Path(home)))
        except (CheckError, subprocess.TimeoutExpired) as error:
            failed.append(name)
            print(f"{name} FAILED. {error}")
    print(f"{len(args.names) - len(failed)} of {len(args.names)} work.", *(f"{name} failed." for name in failed))
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
