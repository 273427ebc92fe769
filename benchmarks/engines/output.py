"""Reads what `llama-bench` and `llama-batched-bench` print, and what `llama-server` replies."""

import json
from dataclasses import dataclass
from typing import Any

from benchmarks.errors import BenchmarkError
from benchmarks.works import Steps


@dataclass(frozen=True)
class Completion:
    decoded: int  # the tokens after the first
    decode_seconds: float  # from the first token to the last
    drafted: int
    accepted: int


def parse_completion(reply: Any, prompt_tokens: int) -> Completion:
    """Refuses a reply to a prompt of another length."""
    try:
        found, timings = reply["usage"]["prompt_tokens"], reply["timings"]
        drafts = timings.get("draft_n", 0), timings.get("draft_n_accepted", 0)
        completion = Completion(timings["predicted_n"] - 1, timings["predicted_ms"] / 1000, *drafts)
    except (LookupError, TypeError):
        raise BenchmarkError(f"Cannot read llama-server's reply: {str(reply)[:500]}") from None
    if found != prompt_tokens:
        raise BenchmarkError(f"llama-server read {found} prompt tokens, not {prompt_tokens}.")
    return completion


def parse_bench(text: str, work: Steps) -> float:
    """The last repetition's seconds, from `llama-bench -o json`. Refuses a test that timed other tokens."""
    try:
        # Some builds print notes on stdout, even inside the array, so only the test's own object is read.
        test, _ = json.JSONDecoder().raw_decode(text, text.rindex("{", 0, text.rindex('"build_commit"')))
        seconds = test["samples_ns"][-1] / 1e9
        num_tokens = round(test["samples_ts"][-1] * seconds)
    except (ValueError, LookupError, TypeError):
        raise BenchmarkError(f"Cannot read llama-bench's output, which ends:\n{text[-500:]}") from None
    if num_tokens != work.timed_tokens:
        raise BenchmarkError(f"llama-bench timed {num_tokens} tokens for {work.name}, not {work.timed_tokens}.")
    return seconds


def parse_batched_bench(text: str, work: Steps) -> float:
    """The seconds of the work's decode steps, from the Markdown table of `llama-batched-bench`."""
    lines = [[cell.strip() for cell in line.split("|")] for line in text.splitlines() if line.startswith("|")]
    header = next((cells for cells in lines if "T_TG s" in cells), [])
    wanted = {"PP": str(work.prompt_tokens), "TG": str(work.decode_steps), "B": str(work.num_seqs)}
    for cells in lines:
        row = dict(zip(header, cells, strict=False))
        if wanted.items() <= row.items() and "T_TG s" in row:
            return float(row["T_TG s"])
    raise BenchmarkError(f"llama-batched-bench printed no row for {wanted}. Its output ends:\n{text[-500:]}")
