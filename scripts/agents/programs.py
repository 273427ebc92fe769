"""What the checks of all programs share."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent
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
