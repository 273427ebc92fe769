"""A build of ik_llama.cpp or llama.cpp, through its own benchmark programs. Each run is a new process."""

import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from benchmarks import commands
from benchmarks.engines import FLASH_ATTENTION, Timer
from benchmarks.engines.output import parse_batched_bench, parse_bench
from benchmarks.errors import BenchmarkError
from benchmarks.work_dir import WorkDir
from benchmarks.works import KV_TYPE, PREFILL_CHUNK_TOKENS, WORKS, Work

_BATCH_CONTEXT_TOKENS = 2048


class Programs:
    def __init__(self, folder: Path, work_dir: WorkDir, threads: int) -> None:
        self._folder, self._work_dir, self._threads = folder, work_dir, threads
        for program in ("llama-bench", "llama-batched-bench"):
            if not (folder / program).is_file():
                raise BenchmarkError(f"{folder} has no {program}. --peer-bin takes a build's folder of programs.")
        usage = self._run("llama-bench", "--help").stdout
        self._is_ik = "--run-time-repack" in usage
        self.name = "ik_llama.cpp" if self._is_ik else "llama.cpp"
        self._commit = "unknown commit"

    @property
    def version(self) -> str:
        return f"{self._commit}, with -rtr" if self._is_ik else self._commit

    def prepare(self, model: str, bits: int) -> None:
        self._work_dir.gguf(model, bits)

    @contextmanager
    def load(self, model: str, bits: int) -> Iterator[Mapping[str, Timer]]:
        file = self._work_dir.gguf(model, bits)
        yield {name: partial(self._time, file, flash) for name, flash in FLASH_ATTENTION.items()}

    def _time(self, file: Path, flash: bool, work: Work) -> float:
        shared = ["-m", file, "-t", self._threads, "-ngl", 0, "-ub", PREFILL_CHUNK_TOKENS]
        shared += ["-ctk", KV_TYPE, "-ctv", KV_TYPE]
        if work.num_seqs > 1:
            done = self._run("llama-batched-bench", *shared, *self._batch_arguments(work, flash))
            return parse_batched_bench(f"{done.stderr}\n{done.stdout}", work)  # ik_llama.cpp's table is on stderr
        output = parse_bench(self._run("llama-bench", *shared, *self._bench_arguments(work, flash)).stdout, work)
        self._commit = output.commit
        return output.seconds

    def _bench_arguments(self, work: Work, flash: bool) -> list[object]:
        test: list[object]
        if not work.decode_steps:
            # ik_llama.cpp warms up on one token, which would leave a first prompt to pay for its buffers' page faults.
            test = ["-p", work.prompt_tokens, "-n", 0, "-r", 2 if self._is_ik else 1]
        elif work == WORKS["decode"]:
            test = ["-p", 0, "-n", work.decode_steps, "-r", 1]
        elif self._is_ik:
            test = ["-p", 0, "-n", 0, "-gp", f"{work.prompt_tokens},{work.decode_steps}", "-r", 1]
        else:
            test = ["-p", 0, "-n", work.decode_steps, "-d", work.prompt_tokens, "-r", 1]
        return [*test, "-fa", int(flash), "-o", "json", *(["-rtr", 1] if self._is_ik else [])]

    def _batch_arguments(self, work: Work, flash: bool) -> list[object]:
        # A first row of two steps warms the process up.
        test = ["-npp", work.prompt_tokens, "-ntg", f"2,{work.decode_steps}", "-npl", work.num_seqs]
        return [*test, "-c", _BATCH_CONTEXT_TOKENS, "-fa", "on" if flash else "off", *(["-rtr"] if self._is_ik else [])]

    def _run(self, program: str, *arguments: object) -> subprocess.CompletedProcess[str]:
        with tempfile.TemporaryDirectory() as scratch:  # some builds leave a log where they run
            return commands.run([self._folder / program, *arguments], cwd=Path(scratch))
