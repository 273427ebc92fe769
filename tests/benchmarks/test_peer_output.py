import json

import pytest

from benchmarks.engines.output import Completion, parse_batched_bench, parse_bench, parse_completion
from benchmarks.errors import BenchmarkError
from benchmarks.works import BATCH, DECODE, LONG, PREFILL

TABLE = """
main: n_kv_max = 2048, n_batch = 2048
|    PP |     TG |    B |   N_KV |   T_PP s | S_PP t/s |   T_TG s | S_TG t/s |      T s |    S t/s |
|-------|--------|------|--------|----------|----------|----------|----------|----------|----------|
|     8 |      2 |    8 |     80 |    0.400 |   160.00 |    0.500 |    32.00 |    0.900 |    88.89 |
|     8 |     32 |    8 |    320 |    0.400 |   160.00 |    1.600 |   160.00 |    2.000 |   160.00 |
"""


def bench_text(num_tokens: int, *seconds: float) -> str:
    test = {
        "build_commit": "abc1234",
        "samples_ns": [int(each * 1e9) for each in seconds],
        "samples_ts": [num_tokens / each for each in seconds],
    }
    return f"[\n==== Repacked 211 tensors\n{json.dumps(test, indent=2)}\n]\n"


def test_bench_gives_the_last_repetition_despite_notes_in_the_json():
    assert parse_bench(bench_text(512, 4, 2), PREFILL) == 2


def test_bench_that_timed_the_prompt_too_is_refused():
    assert parse_bench(bench_text(32, 3), LONG) == 3
    with pytest.raises(BenchmarkError, match="timed 4128 tokens"):
        parse_bench(bench_text(4096 + 32, 30), LONG)


@pytest.mark.parametrize("text", ["", "[\n]", '[{"build_commit": "abc', bench_text(64)])
def test_unreadable_bench_output_is_refused(text):
    with pytest.raises(BenchmarkError, match="Cannot read"):
        parse_bench(text, DECODE)


def test_batched_bench_gives_the_decode_time_and_skips_the_warm_up_row():
    assert parse_batched_bench(TABLE, BATCH) == 1.6


@pytest.mark.parametrize("text", ["", TABLE.replace("     32 |", "     16 |")])
def test_batched_bench_without_the_row_is_refused(text):
    with pytest.raises(BenchmarkError, match="no row"):
        parse_batched_bench(text, BATCH)


def test_a_completions_first_token_belongs_to_its_prompt():
    reply = {"usage": {"prompt_tokens": 9}, "timings": {"predicted_n": 33, "predicted_ms": 500}}
    assert parse_completion(reply, 9) == Completion(32, 0.5, 0, 0)
    reply["timings"] |= {"draft_n": 20, "draft_n_accepted": 15}
    assert parse_completion(reply, 9) == Completion(32, 0.5, 20, 15)
    with pytest.raises(BenchmarkError, match="read 9 prompt tokens, not 8"):
        parse_completion(reply, 8)
    with pytest.raises(BenchmarkError, match="Cannot read"):
        parse_completion({"error": "busy"}, 9)
