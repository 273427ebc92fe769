import json
import mmap
import subprocess
import sys

import pytest

from outrider import LLM, SamplingParams
from outrider.loading import ModelFiles, plan_memory
from outrider.options import EngineOptions
from tests.support import SMOLLM
from tests.support.systems import needs_proc

MIB = 1 << 20

# Runs the widest steps until every block is written, then touches any reserved page that they left alone.
FILL = """
import json, mmap, re, sys, weakref
from pathlib import Path
import numpy as np
from outrider import LLM, SamplingParams

def status(key):
    return int(re.search(key + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024

class Watched(mmap.mmap):
    def __init__(self, *args, **options):
        mappings.add(self)

mappings, mmap.mmap = weakref.WeakSet(), Watched
options = json.loads(sys.argv[2])
sizes = {"start": status("VmRSS")}
with LLM(sys.argv[1], **options) as llm:
    sizes["loading"] = status("VmHWM")
    shape = options["max_seqs"], options["max_context"] - 8
    prompts = np.random.default_rng(0).integers(100, 2000, shape)
    llm.generate(prompts, SamplingParams(ignore_eos=True, seed=0, top_p=0.99, logprobs=5))
    sizes["worked"] = status("VmRSS")
    for pages in mappings:
        np.frombuffer(pages, np.uint8)[:: mmap.PAGESIZE] |= 0
    del pages
    sizes["full"], sizes["peak"] = status("VmRSS"), status("VmHWM")
print(json.dumps(sizes | {"closed": status("VmRSS")}))
"""


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weights": "f32", "kv_cache_dtype": "f32", "max_seqs": 3, "prefill_chunk": 7, "kv_tokens": 100},
        {"weights": "q4", "kv_cache_dtype": "q8", "ssm_h_storage": "bf16", "max_context": 77},
        {"weights": "bf16", "memory": "2MiB", "speculate": "off", "prefix_cache": False},
    ],
)
def test_the_bytes_reserved_equal_the_plans(random_model, monkeypatch, options):
    reserved = []

    class Watched(mmap.mmap):
        def __init__(self, descriptor, size_bytes, **options):
            reserved.append(size_bytes)

    monkeypatch.setattr(mmap, "mmap", Watched)
    options = {"threads": 1, "memory": "1GiB"} | options
    with LLM(random_model, **options) as llm:
        llm.generate([[1] * 50] * 4, SamplingParams(max_tokens=5, seed=0))
    assert sum(reserved) == plan_memory(ModelFiles(random_model), EngineOptions(**options)).total_bytes


@pytest.fixture(scope="module")
def measured():
    """SmolLM2's plan, and the resident bytes of a process that fills it."""
    options = {"max_seqs": 8, "max_context": 128, "kv_cache_dtype": "f32", "speculate": "off", "prefix_cache": False}
    done = subprocess.run([sys.executable, "-c", FILL, SMOLLM, json.dumps(options)], stdout=subprocess.PIPE, check=True)
    return plan_memory(ModelFiles(SMOLLM), EngineOptions(**options)), json.loads(done.stdout)


@needs_proc
def test_with_every_pool_full_the_peak_is_within_200_mib_of_the_plan(measured):
    plan, resident = measured
    assert resident["full"] - resident["worked"] < 0.05 * plan.total_bytes
    assert plan.total_bytes < resident["peak"] <= plan.total_bytes + 200 * MIB


@needs_proc
def test_loading_holds_no_second_copy(measured):
    plan, resident = measured
    [weights_bytes] = [item.bytes for item in plan.items if item.name == "weights"]
    assert weights_bytes < resident["loading"] - resident["start"] < 1.7 * weights_bytes  # the tokenizer takes 0.4


@needs_proc
def test_close_gives_the_plan_back_to_the_system(measured):
    plan, resident = measured
    assert resident["full"] - resident["closed"] > 0.95 * plan.total_bytes
