"""Reads what `llama-bench` and `llama-batched-bench` print."""

import json
from dataclasses import dataclass

from benchmarks.errors import BenchmarkError
from benchmarks.works import Work


@dataclass(frozen=True)
class BenchOutput:
    seconds: float  # of the last repetition
    commit: str


def parse_bench(text: str, work: Work) -> BenchOutput:
    """Takes `llama-bench -o json`, and refuses a test that timed other tokens than the work's."""
    try:
        # Some builds print notes on stdout, even inside the array, so only the test's own object is read.
        test, _ = json.JSONDecoder().raw_decode(text, text.rindex("{", 0, text.rindex('"build_commit"')))
        output = BenchOutput(test["samples_ns"][-1] / 1e9, test["build_commit"])
        num_tokens = round(test["samples_ts"][-1] * output.seconds)
    except (ValueError, LookupError, TypeError):
        raise BenchmarkError(f"Cannot read llama-bench's output, which ends:\n{text[-500:]}") from None
    if num_tokens != work.timed_tokens:
        raise BenchmarkError(f"llama-bench timed {num_tokens} tokens for {work.name}, not {work.timed_tokens}.")
    return output


def parse_batched_bench(text: str, work: Work) -> float:
    """The seconds of the work's decode steps, from the Markdown table of `llama-batched-bench`."""
    lines = [[cell.strip() for cell in line.split("|")] for line in text.splitlines() if line.startswith("|")]
    header = next((cells for cells in lines if "T_TG s" in cells), [])
    wanted = {"PP": str(work.prompt_tokens), "TG": str(work.decode_steps), "B": str(work.num_seqs)}
    for cells in lines:
        row = dict(zip(header, cells, strict=False))
        if wanted.items() <= row.items() and "T_TG s" in row:
            return float(row["T_TG s"])
    raise BenchmarkError(f"llama-batched-bench printed no row for {wanted}. Its output ends:\n{text[-500:]}")
