import pytest

from benchmarks.engines import Run
from benchmarks.errors import BenchmarkError
from benchmarks.results import Measurement
from benchmarks.rows import WORK_NAMES, choose
from benchmarks.turns import measure, shortlist
from benchmarks.works import AGENT, BATCH, DECODE, LONG, PREFILL, PREFILL_CHUNK_TOKENS, Steps, Work

WORK = Steps("test", prompt_tokens=4, decode_steps=5, num_seqs=2)


def scripted(calls: list[str], name: str, *speeds: float):
    remaining = iter(speeds)

    def timer(work: Work) -> Run:
        calls.append(name)
        return Run(10, 10 / next(remaining))

    return timer


def broken(work: Work) -> Run:
    raise BenchmarkError("It crashed.")


def test_engines_take_turns_after_a_warm_up_that_is_not_counted():
    calls = []
    engines = {
        "ours": {"": scripted(calls, "ours", 1, 20, 40)},
        "peer": {"on": scripted(calls, "on", 5), "off": scripted(calls, "off", 10, 2, 4)},
    }
    measured = measure(WORK, engines, 2, lambda: calls.append("idle"))
    assert calls[1::2] == ["ours", "on", "off", "ours", "off", "ours", "off"]
    assert set(calls[::2]) == {"idle"}
    assert measured["ours"].samples == [20, 40]
    assert (measured["peer"].setting, measured["peer"].samples) == ("off", [2, 4])


def test_close_settings_get_a_second_try():
    timers = {"on": scripted([], "on", 9, 20, 40), "off": scripted([], "off", 10, 10)}
    measured = measure(WORK, {"peer": timers}, 1, lambda: None)["peer"]
    assert (measured.setting, measured.samples) == ("on", [40])


def test_a_setting_that_fails_is_left_out_unless_all_do():
    timers = {"on": broken, "off": scripted([], "off", 10, 10)}
    assert measure(WORK, {"peer": timers}, 1, lambda: None)["peer"].warm_up == {"off": 10}
    with pytest.raises(BenchmarkError, match="crashed"):
        measure(WORK, {"peer": {"on": broken, "off": broken}}, 1, lambda: None)


def test_rows_count_only_their_timed_tokens():
    counts = {work.name: work.timed_tokens for work in (PREFILL, DECODE, LONG, BATCH)}
    assert counts == {"prefill": 512, "decode": 64, "long": 32, "batch": 256}


def test_the_batch_prompts_share_one_step():
    assert BATCH.num_seqs * BATCH.prompt_tokens <= PREFILL_CHUNK_TOKENS


def test_an_agent_warms_up_on_a_short_session_and_is_measured_in_seconds():
    measured = measure(AGENT, {"ours": {"": lambda work: Run(100, work.turns)}}, 2, lambda: None)["ours"]
    assert (measured.warm_up, measured.samples) == ({"": 50}, [10, 10])


def test_another_width_tries_the_better_half_of_the_settings():
    timers = dict.fromkeys("abc", broken)
    assert list(shortlist(timers, None)) == ["a", "b", "c"]
    assert list(shortlist(timers, Measurement([1], "c", {"a": 2, "b": 1, "c": 3}))) == ["c", "a"]


def test_rows_run_on_their_own_models():
    chosen = choose(["hybrid", "s360"], [8, 4], WORK_NAMES)
    assert len(chosen) == 6 * 4 + 2 + 2 + 1
    assert {row for row in chosen if row[1] == 4 and row[2] in ("edit", "agent", "context")} == {
        ("s360", 4, "edit"),
        ("hybrid", 4, "agent"),
    }
