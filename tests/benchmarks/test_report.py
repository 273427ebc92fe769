from dataclasses import replace

import pytest

from benchmarks.errors import BenchmarkError
from benchmarks.report import main, to_markdown
from benchmarks.results import Comparison, Measurement, Row, merge

OURS = Measurement([300, 120, 150])
SLOW = Measurement([50, 500, 40], "fa off", {"fa on": 30, "fa off": 45}, {"drafted": 7})
FAST = Measurement([100, 99, 101], "fa on", {"fa on": 90, "fa off": 45})
ALL = {"ours": OURS, "slow": SLOW, "fast": FAST}


def comparison(*rows: Row, kernels: str = "avx512", engines=ALL) -> Comparison:
    return Comparison("Some CPU", "Linux", kernels, 2, "f16", dict.fromkeys(engines, "1.0"), list(rows))


def lines(*rows: Row, **fields) -> list[str]:
    return to_markdown(comparison(*rows, **fields)).splitlines()


def test_table_has_medians_spreads_and_the_ratio_to_the_faster_median():
    found = lines(Row("hybrid", 8, "prefill", ALL))
    assert "| model | work | bits | ours | slow | fast | ratio |" in found
    assert "| hybrid | prefill | 8 | 150 (120-300) | 50.0 (40.0-500.0) | 100 (99-101) | 1.50x |" in found
    assert "| hybrid | prefill | 8 |  | fa off; 7 drafted | fa on |" in found


def test_rows_may_differ_in_their_repeats():
    rows = Row("hybrid", 8, "prefill", ALL), Row("hybrid", 8, "long", {"ours": Measurement([10])}, [1e9])
    assert any("the median of 1 or 3," in line for line in lines(*rows))


def test_table_without_peers_has_no_ratio():
    assert "| s360 | batch | 4 | 150 (120-300) |  |" in lines(Row("s360", 4, "batch", {"ours": OURS}), engines=["ours"])


def test_an_agent_is_faster_in_fewer_seconds_and_a_peer_may_be_absent():
    row = Row("hybrid", 8, "agent", {"ours": Measurement([10]), "fast": Measurement([14])})
    assert "| hybrid | agent | 8 | 10.0 s (10.0-10.0) |  | 14.0 s (14.0-14.0) | 1.40x |" in lines(row)
    assert Row("hybrid", 8, "agent", row.measured | {"slow": Measurement([30])}).ratio == 1.4


def test_decode_is_set_against_the_bandwidth():
    row = Row("hybrid", 8, "decode", ALL, [39e9, 40e9, 50e9], step_bytes=200_000_000)
    assert "| hybrid | decode | 8 | 200 | 30.0 | 40.0 (39.0-50.0) | 75% |" in lines(row)


def test_a_longer_context_is_set_against_reading_its_kv():
    row = Row("hybrid", 8, "context", {"1,600": Measurement([50]), "16,000": Measurement([40])}, [50e9], 200_000_000)
    assert "| hybrid | 8 | 20.0 (20.0-20.0) | 25.0 (25.0-25.0) | 5.0 | 4.0 | 1.25x |" in lines(row)


def test_memory_is_set_against_the_smaller_peer():
    peaks = {name: Measurement([size << 20]) for name, size in zip(ALL, (900, 850, 1200), strict=True)}
    assert "| s360 | 4 | 900 | 850 | 1200 | +50 |" in lines(Row("s360", 4, "memory", peaks))


def test_a_file_keeps_everything(tmp_path):
    written = comparison(Row("hybrid", 8, "decode", ALL, [1e9], 5))
    written.write(tmp_path / "a.json")
    assert Comparison.read(tmp_path / "a.json") == written


def test_later_rows_replace_earlier_ones_of_their_kernel_set():
    old, kept, new = Row("s360", 8, "batch", ALL), Row("s360", 4, "batch", ALL), Row("s360", 8, "batch", {"ours": FAST})
    again = replace(comparison(new), versions={"ours": "2.0"})
    wide, narrow = merge([comparison(old, kept), comparison(old, kernels="avx2"), again])
    assert (wide.rows, narrow.rows) == ([new, kept], [old])
    assert wide.versions == {"ours": "1.0; 2.0", "slow": "1.0", "fast": "1.0"}
    with pytest.raises(BenchmarkError, match="differ in threads cannot share a table: 2 and 4"):
        merge([again, replace(again, threads=4)])


def test_the_command_prints_each_kernel_set(tmp_path, capsys):
    for kernels in ("avx512", "avx2"):
        comparison(Row("hybrid", 8, "prefill", ALL), kernels=kernels).write(tmp_path / kernels)
    assert main([str(tmp_path / "avx512"), str(tmp_path / "avx2")]) == 0
    assert [line for line in capsys.readouterr().out.splitlines() if "#" in line] == ["### AVX-512 VNNI", "### AVX2"]


@pytest.mark.parametrize("text", ["", "[]", '{"rows": [{}]}', '{"rows": []}'])
def test_another_file_is_refused(tmp_path, capsys, text):
    (tmp_path / "a.json").write_text(text)
    assert main([str(tmp_path / "a.json")]) == 2
    assert "a.json is not from" in capsys.readouterr().err
