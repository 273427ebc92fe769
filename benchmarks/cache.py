"""Measures the prefix cache on the hybrid model, at 8 bits. Run it on an otherwise idle machine."""

import multiprocessing
import os
import random
import tempfile
import time
from pathlib import Path

from benchmarks import pairs
from outrider import LLM, SamplingParams

OPTIONS = {"weights": "q8", "max_context": 8192, "progress": False}
CACHED_TOKENS, NEW_TOKENS = 4096, 32
MISSES_PER_TURN = 2


def noise(length: int) -> list[int]:
    return random.choices(range(1000, 49000), k=length)


def timed(llm: LLM, prompt: list[int], max_tokens: int = 1, least_cached: int = 0) -> float:
    began = time.perf_counter()
    [result] = llm.generate(prompt, SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True))
    seconds = time.perf_counter() - began
    if not least_cached <= result.stats.cached_tokens <= least_cached + 16:
        raise SystemExit(f"{result.stats.cached_tokens} tokens were cached, where {least_cached} were expected.")
    return seconds


def after_restart(model: Path, folder: str, prompt: list[int]) -> float:
    with LLM(model, **OPTIONS, cache_dir=folder) as llm:
        return timed(llm, prompt, least_cached=CACHED_TOKENS)


def evict_from_page_cache(folder: str) -> None:
    os.sync()
    for path in Path(folder).rglob("*"):
        if path.is_file() and hasattr(os, "posix_fadvise"):
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def first_token(model: Path, repeats: int) -> None:
    samples: dict[str, list[float]] = {}
    for _ in range(repeats):
        shared = noise(CACHED_TOKENS)
        with tempfile.TemporaryDirectory() as folder:
            with LLM(model, **OPTIONS, prefix_cache=False) as llm:
                timed(llm, noise(64))
                cold = timed(llm, shared + noise(NEW_TOKENS))
            with LLM(model, **OPTIONS, cache_dir=folder) as llm:
                timed(llm, [*shared, 0])  # the state of a prompt's last token is not kept
                blob = llm.export_prefix([*shared, 0])
            with LLM(model, **OPTIONS) as llm:
                timed(llm, noise(64))
                llm.import_prefix(blob)
                seconds = {"from memory": timed(llm, shared + noise(NEW_TOKENS), least_cached=CACHED_TOKENS)}
            for source in ("from disk in a new process", "the same, its files not in the system's page cache"):
                if "page cache" in source:
                    evict_from_page_cache(folder)
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    seconds[source] = pool.apply(after_restart, (model, folder, shared + noise(NEW_TOKENS)))
        samples.setdefault("cold, in seconds", []).append(cold)
        for source, value in seconds.items():
            samples.setdefault(f"{source}, times sooner", []).append(cold / value)
    for what, values in samples.items():
        pairs.report(f"first token of {CACHED_TOKENS:,} + {NEW_TOKENS}: {what}", values, 1)


def cost_of_misses(model: Path, repeats: int) -> None:
    """While a cache fills, each snapshot goes to pages that the system has yet to provide."""
    for state, size in (("a full cache", "64MiB"), ("a cache that is filling", "4GiB")):
        options = OPTIONS | {"speculate": "off"}
        with LLM(model, **options, cache_memory=size) as on, LLM(model, **options, prefix_cache=False) as off:
            ratios, shares = zip(*(_misses(on, off) for _ in range(1 + repeats)), strict=True)
        pairs.report(f"no hits, {state}: time with it over time without", ratios[1:], 3)
        pairs.report(f"no hits, {state}: percent of the time inside its calls", shares[1:])


def _misses(on: LLM, off: LLM) -> tuple[float, float]:
    caching = on._service.engine._caching
    inside = _time_calls(caching, ("find", "follows", "resume", "cut", "after_step", "retire"))
    seconds = {on: 0.0, off: 0.0}
    for index in range(MISSES_PER_TURN):
        prompt = noise(512)
        for llm in (on, off) if index % 2 else (off, on):
            seconds[llm] += timed(llm, prompt, max_tokens=32)
    return seconds[on] / seconds[off], 100 * sum(inside) / seconds[on]


def _time_calls(target: object, names: tuple[str, ...]) -> list[float]:
    seconds: list[float] = []
    for name in names:

        def call(*arguments, method=getattr(target, name)):  # noqa: B008
            began = time.perf_counter()
            result = method(*arguments)
            seconds.append(time.perf_counter() - began)
            return result

        setattr(target, name, call)
    return seconds


def main() -> None:
    works = {"hits": first_token, "misses": cost_of_misses}
    work_dir, chosen, repeats = pairs.start("cache", __doc__, list(works))
    random.seed(0)
    for work in chosen:
        works[work](work_dir.checkpoint("hybrid"), repeats)


if __name__ == "__main__":
    main()
