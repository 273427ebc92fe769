import pytest

from benchmarks.errors import BenchmarkError
from benchmarks.turns import measure
from benchmarks.works import PREFILL_CHUNK_TOKENS, WORKS, Work

WORK = Work("test", prompt_tokens=4, decode_steps=5, num_seqs=2)


def scripted(calls: list[str], name: str, *speeds: float):
    remaining = iter(speeds)

    def timer(work: Work) -> float:
        calls.append(name)
        return 10 / next(remaining)

    return timer


def broken(work: Work) -> float:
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
    counts = {name: work.timed_tokens for name, work in WORKS.items()}
    assert counts == {"prefill": 512, "decode": 64, "long": 32, "batch": 256}


def test_the_batch_prompts_share_one_step():
    assert WORKS["batch"].num_seqs * WORKS["batch"].prompt_tokens <= PREFILL_CHUNK_TOKENS
