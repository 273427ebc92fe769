"""What each program must do against the server. scripts/check-agents installs them, and runs this with no network."""

import argparse
import os
import re
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from outrider import LLM
from scripts.agents.forcing import ANSWER, Json, forcing

HERE = Path(__file__).parent
DOCS = (HERE.parents[1] / "docs/serving.md").read_text()
# Codex's and Claude Code's first prompts overflow SmolLM2's context. The tiny model takes them, and is forced to call.
TINY, SMOLLM = str(HERE.parents[1] / "tests/fixtures/qwen35-tiny"), "HuggingFaceTB/SmolLM2-1.7B-Instruct"
EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
PORT, PORT_BEHIND = 8000, 8001
COMMAND, PRINTED = "expr 6006 + 1001", "7007"  # only running the first gives the second
SHORT = "--max-context=2048"
PATIENCE_SECONDS = 900


class CheckError(Exception):
    """A program did not do what it must."""


def expect(condition: object, fault: str) -> None:
    if not condition:
        raise CheckError(fault)


@dataclass(frozen=True)
class Program:
    """An installed program, with an empty home to work in."""

    venv: Path
    home: Path

    def file(self, pattern: str) -> Path:
        return next(self.venv.glob(f"lib/*/site-packages/{pattern}"))

    def run(self, *command: str | Path, **variables: str) -> str:
        """What a command prints. It sees none of this process's environment."""
        variables |= {"HOME": str(self.home), "PATH": f"{self.venv / 'bin'}:{os.defpath}"}
        done = subprocess.run(
            command,
            cwd=self.home,
            env=variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE_SECONDS,
        )
        expect(done.returncode == 0, f"It ended with status {done.returncode}:\n{done.stdout}{done.stderr}")
        return done.stdout


@contextmanager
def serving(model: str, port: int, *flags: str) -> Iterator[None]:
    command = [sys.executable, "-m", "outrider", "serve", model, f"--port={port}", *flags]
    command += ["--max-seqs=1", "--temperature=0", "--max-tokens=256"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr
        try:
            while not (line := server.stderr.readline()).startswith("Serving on"):
                expect(line, "The server did not start.")
                print(line, end="")
            yield
        finally:
            server.terminate()
            print(server.stderr.read(), end="")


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


CHECKS = {
    "codex": (codex, TINY),
    "claude-code": (claude_code, TINY),
    "aider": (aider, SMOLLM),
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
                CHECKS[name][0](Program(args.work / name, Path(home)))
        except (CheckError, subprocess.TimeoutExpired) as error:
            failed.append(name)
            print(f"{name} FAILED. {error}")
    print(f"{len(args.names) - len(failed)} of {len(args.names)} work.", *(f"{name} failed." for name in failed))
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
