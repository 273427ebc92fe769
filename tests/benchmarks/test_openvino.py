"""How OpenVINO is run and timed. Its own packages are stood in for, by ones that report what they were asked."""

import json
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from benchmarks.engines import Run
from benchmarks.engines.openvino import OpenVino
from benchmarks.errors import BenchmarkError
from benchmarks.work_dir import WorkDir
from benchmarks.works import BATCH, LONG

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs network namespaces")

GENAI = """
import json, os, pathlib, types
SchedulerConfig, TokenizedInputs = types.SimpleNamespace, lambda ids, mask: ids
class LLMPipeline:
    def __init__(self, model, device, **properties):
        print("a library's chatter")
        assert "KV_CACHE_PRECISION" not in properties, "no such precision"
        self.lost = "DYNAMIC_QUANTIZATION_GROUP_SIZE" in properties
        seen = {"network": os.readlink("/proc/self/ns/net"), **vars(properties["scheduler_config"])}
        pathlib.Path("~/seen").expanduser().write_text(json.dumps(seen))
    def generate(self, ids, max_new_tokens, **options):
        raw = types.SimpleNamespace(m_new_token_times=[5000 + 250 * step for step in range(max_new_tokens)])
        tokens = [[0] * (max_new_tokens - self.lost)] * len(ids)
        return types.SimpleNamespace(tokens=tokens, perf_metrics=types.SimpleNamespace(raw_metrics=raw))
"""


@pytest.fixture
def engine(tmp_path):
    files = {
        "bin/python": f'#!/bin/sh\nPYTHONPATH={tmp_path} exec {sys.executable} "$@"',
        "bin/optimum-cli": "",
        "openvino.py": "Tensor = list",
        "openvino_genai.py": GENAI,
        "openvino_genai-1.dist-info/METADATA": "Version: 1",
        "optimum_intel-2.dist-info/METADATA": "Version: 2",
        "hybrid-openvino-int8/model": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "bin/python").chmod(0o700)
    return OpenVino(tmp_path, WorkDir(tmp_path), 2)


@pytest.mark.parametrize("work", [BATCH, LONG], ids=lambda work: work.name)
def test_only_the_steps_are_timed_and_it_has_no_network(engine, work, tmp_path):
    with ExitStack() as stack:
        assert engine.timers("hybrid", 8, work, stack)["paged"](work) == Run(work.timed_tokens, 8)
    seen = json.loads((tmp_path / "openvino-home/seen").read_text())
    assert seen["network"] != str(Path("/proc/self/ns/net").readlink())
    assert seen["enable_prefix_caching"] == work.keeps_prompt


def test_a_setting_that_fails_or_does_less_work_is_refused(engine):
    with ExitStack() as stack:
        timers = engine.timers("hybrid", 8, BATCH, stack)
        with pytest.raises(BenchmarkError, match=r"(?s)gave no answer.*no such precision"):
            timers["paged, f16 KV"](BATCH)
        with pytest.raises(BenchmarkError, match="did other work"):
            timers["paged, float inputs"](BATCH)


def test_another_folder_is_refused(tmp_path):
    with pytest.raises(BenchmarkError, match="has no bin/optimum-cli"):
        OpenVino(tmp_path, WorkDir(tmp_path), 2)
