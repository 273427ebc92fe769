"""NVRTC compiles the kernels that published models launch. It needs no GPU."""

import functools
import json
import re
import tempfile
from itertools import cycle
from pathlib import Path

import pytest

from outrider.backends.cuda import nvrtc
from outrider.backends.cuda.kernel import MOST_SHARED_BYTES, SOURCES
from tests.support.dry_run import DryRun
from tests.support.published import PUBLISHED
from tests.support.systems import not_on_windows
from tests.support.unrun_launches import ARCHITECTURES, TAKES_ALL

pytestmark = not_on_windows("commits what is reserved, and a dry run of the largest model reserves 39 GiB")

# With their budgets: the first is split.
MODELS = {"Qwen3.5-35B-A3B": "16GiB"} | dict.fromkeys(("Qwen3.8-Flash-Next", "Kimi-K3", "gpt-oss-20b"), "4TiB")
if TAKES_ALL:
    MODELS = dict.fromkeys(PUBLISHED, "4TiB") | MODELS


@functools.cache
def launches_of(name):
    """Those of decoding and verifying, and all that it uses."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(PUBLISHED[name][0]))
        run = DryRun(folder, weights="q4", max_context=2048, gpu_memory=MODELS[name])
    others = run.driver.launches + run.step(512) + run.step(0) + run.draft()
    decoding = run.step(1) + run.step(4) + (run.step(1, 8) if TAKES_ALL else [])
    return decoding, decoding + others


def every_kernel(index):
    """With its launches."""
    kernels = {}
    for launch in (launch for name in MODELS for launch in launches_of(name)[index]):
        kernels.setdefault(launch.kernel, []).append(launch)
    return kernels


def assert_a_card_takes(launch, compiled):
    """The emulator has neither limit. A block's registers come in units of 8 for each of 4 warps."""
    registers, threads = compiled.registers + -compiled.registers % 8, launch.threads + -launch.threads % 128
    assert registers * threads <= 64 << 10, launch.kernel.name
    assert compiled.shared_bytes + launch.shared_bytes <= MOST_SHARED_BYTES, launch.kernel.name


def test_the_models_launch_every_kernel():
    sources = " ".join(path.read_text() for path in SOURCES.iterdir())
    functions = set(re.findall(r"__global__ void\s+(?:__launch_bounds__\(.*?\)\s+)?(\w+)\(", sources))
    assert len(functions) == sources.count("__global__")
    assert {kernel.function for kernel in every_kernel(1)} == functions


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_kernel_compiles_and_decoding_spills_no_registers(architecture):
    """Each function meets every architecture. The further settings of its template take turns."""
    decoding, functions, turns = every_kernel(0), set(), cycle(ARCHITECTURES)
    for kernel, launches in every_kernel(1).items():
        if TAKES_ALL or kernel.function not in functions or (kernel in decoding and next(turns) == architecture):
            compiled = nvrtc.compile_kernel(kernel, architecture)
            assert compiled.registers > 0
            assert kernel not in decoding or compiled.spilled_bytes == 0, kernel.name
            for launch in launches:
                assert_a_card_takes(launch, compiled)
        functions.add(kernel.function)
