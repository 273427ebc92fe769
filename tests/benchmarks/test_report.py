import json

from benchmarks.report import to_json, to_markdown
from benchmarks.results import Comparison, Measurement, Row

OURS = Measurement([300, 120, 150], "", {"": 100})
SLOW = Measurement([50, 500, 40], "fa off", {"fa on": 30, "fa off": 45})
FAST = Measurement([100, 99, 101], "fa on", {"fa on": 90, "fa off": 45})


def comparison(**engines: Measurement) -> Comparison:
    versions = dict.fromkeys(engines, "1.0")
    return Comparison("Some CPU", "Linux", 2, "f16", 3, versions, [Row("hybrid", 8, "decode", engines)])


def test_table_has_medians_spreads_and_the_ratio_to_the_faster_median():
    lines = to_markdown(comparison(ours=OURS, slow=SLOW, fast=FAST)).splitlines()
    assert lines[2] == "| model | bits | work | ours | slow | fast | ratio |"
    assert (
        lines[4] == "| hybrid | 8 | decode | 150 (120-300) | 50.0 (40.0-500.0, fa off) | 100 (99-101, fa on) | 1.50x |"
    )
    assert "Some CPU" in lines[6]


def test_table_without_peers_has_no_ratio():
    text = to_markdown(comparison(ours=OURS))
    assert "| hybrid | 8 | decode | 150 (120-300) |\n" in text
    assert "ratio" not in text


def test_json_keeps_every_sample():
    [row] = json.loads(to_json(comparison(ours=OURS, slow=SLOW)))["rows"]
    assert row["ratio"] == 3
    assert row["engines"]["slow"] == {
        "samples": [50, 500, 40],
        "median": 50,
        "setting": "fa off",
        "warm_up": SLOW.warm_up,
    }
