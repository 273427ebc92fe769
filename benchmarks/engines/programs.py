"""A build of ik_llama.cpp or llama.cpp, through its own programs. A run of a benchmark program is a new process."""

import re
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks import commands
from benchmarks.engines import FLASH_ATTENTION, Run, Timer, llama_server
from benchmarks.engines.output import parse_batched_bench, parse_bench
from benchmarks.errors import BenchmarkError
from benchmarks.work_dir import WorkDir
from benchmarks.works import KV_TYPE, MEMORY, PREFILL_CHUNK_TOKENS, Edits, Steps, Work

_BATCH_CONTEXT_TOKENS = 2048


class Programs:
    def __init__(self, folder: Path, work_dir: WorkDir, threads: int) -> None:
        self._folder, self._work_dir, self._threads = folder, work_dir, threads
        for program in ("llama-bench", "llama-batched-bench", "llama-server"):
            if not (folder / program).is_file():
                raise BenchmarkError(f"{folder} has no {program}. --peer-bin takes a build's folder of programs.")
        self._is_ik = "--run-time-repack" in commands.run([folder / "llama-bench", "--help"]).stdout
        self.name = "ik_llama.cpp" if self._is_ik else "llama.cpp"
        done = commands.run([folder / "llama-server", "--version"])
        commit = re.search(r"version: .*\((\w+)\)", done.stdout + done.stderr)
        self.version = (commit[1] if commit else "unknown commit") + ", with -rtr" * self._is_ik

    def prepare(self, model: str, bits: int) -> None:
        self._work_dir.gguf(model, bits)

    def timers(self, model: str, bits: int, work: Work, stack: ExitStack) -> Mapping[str, Timer]:
        file = self._work_dir.gguf(model, bits)
        if isinstance(work, Steps) and not work.keeps_prompt:
            return self.file_timers(file, work, stack)
        server = {
            name: [*self._command("llama-server", file, flash), "-np", 1, "-c", work.length_tokens + 64]
            for name, flash in FLASH_ATTENTION.items()
        }
        if isinstance(work, Edits):
            return llama_server.edit_timers(server, work.requests(self._work_dir.checkpoint(model)), self._is_ik)
        return {name: llama_server.kept_timer(command, self._is_ik, stack) for name, command in server.items()}

    def file_timers(self, file: Path, work: Steps, stack: ExitStack) -> Mapping[str, Timer]:
        timer = self._time_batch if work.num_seqs > 1 else self._time_alone
        return {name: partial(timer, file, flash) for name, flash in FLASH_ATTENTION.items()}

    def command(self, model: str, bits: int) -> list[object]:
        command = self._command("llama-batched-bench", self._work_dir.gguf(model, bits), flash=True)
        test = ["-npp", MEMORY.prompt_tokens, "-ntg", MEMORY.decode_steps, "-npl", MEMORY.num_seqs]
        return [*command, *test, "-c", MEMORY.num_seqs * MEMORY.length_tokens]

    def server_command(self, file: Path, context_tokens: int, *, repacks: bool) -> list[object]:
        """Of a server with one slot and no store of prompts. Unless it repacks, it runs on the file's own pages."""
        command = [word for word in self._command("llama-server", file, flash=True) if repacks or word != "-rtr"]
        return [
            *command,
            *["--no-repack"] * (not repacks and not self._is_ik),
            "-np",
            1,
            "-c",
            context_tokens,
            "-cram",
            0,
        ]

    def _time_alone(self, file: Path, flash: bool, work: Steps) -> Run:
        if work.decode_steps:
            test = ["-p", 0, "-n", work.decode_steps, "-r", 1]
        else:
            # ik_llama.cpp warms up on one token, which would leave a first prompt to pay for its buffers' page faults.
            test = ["-p", work.prompt_tokens, "-n", 0, "-r", 2 if self._is_ik else 1]
        done = commands.run([*self._command("llama-bench", file, flash), *test, "-o", "json"])
        return Run(work.timed_tokens, parse_bench(done.stdout, work))

    def _time_batch(self, file: Path, flash: bool, work: Steps) -> Run:
        # A first row of two steps warms the process up.
        test = ["-npp", work.prompt_tokens, "-ntg", f"2,{work.decode_steps}", "-npl", work.num_seqs]
        done = commands.run([*self._command("llama-batched-bench", file, flash), *test, "-c", _BATCH_CONTEXT_TOKENS])
        # ik_llama.cpp's table is on stderr.
        return Run(work.timed_tokens, parse_batched_bench(f"{done.stderr}\n{done.stdout}", work))

    def _command(self, program: str, file: Path, flash: bool) -> list[object]:
        command = [self._folder / program, "-m", file, "-t", self._threads, "-ngl", 0, "-ub", PREFILL_CHUNK_TOKENS]
        command += ["-ctk", KV_TYPE, "-ctv", KV_TYPE]
        if program == "llama-bench":
            return [*command, "-fa", int(flash), *["-rtr", 1] * self._is_ik]
        return [*command, "-fa", "on" if flash else "off", *["-rtr"] * self._is_ik]
