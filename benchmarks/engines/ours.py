"""Outrider, through its public API."""

import importlib.metadata
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import outrider
from benchmarks import commands
from benchmarks.engines import Timer
from benchmarks.errors import BenchmarkError
from benchmarks.work_dir import WorkDir
from benchmarks.works import KV_TYPE, PREFILL_CHUNK_TOKENS, WORKS, Work
from outrider import LLM, SamplingParams
from outrider.backends.native import choose_isa


class Outrider:
    name = "Outrider"

    def __init__(self, work_dir: WorkDir, threads: int) -> None:
        self._work_dir, self._threads = work_dir, threads
        self.version = f"{_release()}, {choose_isa()} kernels"

    def prepare(self, model: str, bits: int) -> None:
        self._work_dir.checkpoint(model)

    @contextmanager
    def load(self, model: str, bits: int) -> Iterator[Mapping[str, Timer]]:
        with LLM(
            self._work_dir.checkpoint(model),
            weights=f"q{bits}",
            kv_cache_dtype=KV_TYPE,
            threads=self._threads,
            max_context=max(work.length_tokens for work in WORKS.values()) + 1,
            max_seqs=max(work.num_seqs for work in WORKS.values()),
            prefill_chunk=PREFILL_CHUNK_TOKENS,
            speculate="off",
            prefix_cache=False,
            progress=False,
        ) as llm:
            yield {"": partial(_time, llm)}


def _time(llm: LLM, work: Work) -> float:
    prompts = [tokens[: work.prompt_tokens] for tokens in work.tokens()]
    # The first token comes from the prompt's last step, so n decode steps make n + 1 tokens.
    params = SamplingParams(max_tokens=work.decode_steps + 1, temperature=0.7, seed=0, ignore_eos=True)
    began = time.perf_counter()
    results = llm.generate(prompts, params)
    seconds = time.perf_counter() - began
    for result in results:
        stats = result.stats
        if (
            len(result.token_ids) != params.max_tokens
            or stats.preemptions
            or stats.cached_tokens
            or stats.drafted_tokens
        ):
            raise BenchmarkError(f"Outrider did other work than {work}: {len(result.token_ids)} tokens, {stats}.")
    return max(result.stats.decode_seconds for result in results) if work.decode_steps else seconds


def _release() -> str:
    """The commit when it runs from a checkout, and otherwise the installed version."""
    root = Path(outrider.__file__).parents[2]
    if (root / ".git").exists() and shutil.which("git"):
        return commands.run(["git", "describe", "--always", "--dirty"], cwd=root, check=False).stdout.strip()
    try:
        return importlib.metadata.version("outrider")
    except importlib.metadata.PackageNotFoundError:
        return "unknown version"
