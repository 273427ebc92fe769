import pytest

from outrider.cli import bench, bench_bandwidth
from outrider.cli.bench_rows import ROWS, Row, Run
from outrider.cli.loading import load
from outrider.loading import ModelFiles
from outrider.options import EngineOptions
from tests.support import TINY
from tests.support.random_model import write_random_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_random_model(tmp_path_factory.mktemp("bench"), "qwen35", max_position_embeddings=8192)


@pytest.fixture(autouse=True)
def small_buffer(monkeypatch):
    monkeypatch.setattr(bench_bandwidth, "_BUFFER_BYTES", 1 << 20)


def test_every_row_does_its_work(cli, model):
    [report] = cli("bench", model, "--rows", "all", "--repeats", "1", "--threads", "1", "--json").objects
    rows = {row["name"]: row for row in report["rows"]}
    tokens = {"prefill": 512, "decode": 64, "long-decode": 32, "batch": 256}
    assert {name: rows[name]["tokens"] for name in tokens} == tokens
    for name in tokens:
        assert rows[name]["kernel_bytes"].keys() <= rows[name]["kernel_seconds"].keys()
        assert 0 < rows[name]["python_share"] < 1  # it would be negative if another run's kernels were counted
        assert rows[name]["kernel_seconds"]["Matmul"] > 0


def test_acceptance_is_shown_by_depth(cli):
    flags = "bench", TINY, "--rows", "plain,speculation", "--repeats", "1", "--threads", "1", "--draft-tokens", "2"
    plain, fast = cli(*flags, "--json").objects[0]["rows"]
    assert (plain["tokens"], fast["tokens"], plain["drafted_by_depth"]) == (96, 96, [])
    assert fast["drafted_by_depth"][0] >= fast["accepted_by_depth"][0] > fast["accepted_by_depth"][1] > 0
    table = cli(*flags).out.split("\n\n")[1].splitlines()
    assert table[2].split()[:3] == ["2", str(fast["drafted_by_depth"][1]), str(fast["accepted_by_depth"][1])]


def test_the_draft_memory_does_not_recall_the_warm_up(cli):
    flags = "--rows", "speculation", "--repeats", "1", "--threads", "1", "--draft-tokens", "8", "--speculate", "memory"
    [row] = cli("bench", TINY, *flags, "--json").objects[0]["rows"]
    with load(ModelFiles(TINY), EngineOptions(threads=1, draft_tokens=8, speculate="memory")) as service:
        [first] = ROWS[-1].run(service).stats
    assert row["accepted_by_depth"] == first.accepted_by_depth


def test_rows_that_do_not_fit_are_skipped(cli, model):
    flags = "--max-context", "100", "--max-seqs", "2", "--threads", "1", "--repeats", "1", "--profile"
    status, out, err = cli("bench", model, *flags)
    speeds, profile = out.split("\n\n")
    assert (status, [line.split()[0] for line in speeds.splitlines()]) == (0, ["row", "decode"])
    cells = {line.split()[0]: line.split()[1:] for line in profile.splitlines()}
    assert [len(cells[kind]) for kind in ("Matmul", "Attend", "DeltaRule", "all", "Sample")] == [6, 6, 6, 6, 2]
    assert "prefill needs a context of 513" in err
    assert "batch needs --max-seqs 8" in err


def test_the_figures_leave_out_the_warm_up_and_a_row_sets_its_own_options(cli, model, monkeypatch):
    seconds = iter([50.0, 1.0, 4.0, 2.0])

    def run(service):
        assert service.plan.options.kv_cache_dtype == "f32"
        return Run(100, next(seconds), {"Matmul": 0.5})

    row = Row(name="new", work="", run=run, context_tokens=2, options={"kv_cache_dtype": "f32"})
    monkeypatch.setattr(bench, "ROWS", (*ROWS, row))
    [report] = cli("bench", model, "--rows", "new", "--repeats", "3", "--kv-cache-dtype", "q8", "--json").objects
    [found] = report["rows"]
    assert (found["runs"], found["tokens_per_second"], found["spread"]) == ([100, 25, 50], 50, 1.5)
    assert (found["python_share"], found["kernel_seconds"]) == (0.75, {"Matmul": 0.5})
