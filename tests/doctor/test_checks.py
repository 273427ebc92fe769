"""The doctor's checks pass on every kernel set, and each kind of them can fail."""

import json
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file

from outrider import LLM
from outrider.backends.native._native import Device
from outrider.doctor import checks, kernel_cases, promise, worker
from outrider.doctor.findings import Finding, advise
from outrider.doctor.random_checkpoint import write_random_model
from outrider.doctor.random_data import StableGenerator, draw_weight
from outrider.models import load_circuit

pytestmark = pytest.mark.kernels


@pytest.fixture
def problems(monkeypatch, tmp_path):
    """Runs the checks whose names start so, as the worker does, and gives those that fail."""

    def run(*starts):
        chosen = {name: check for name, check in checks.cpu_checks(tmp_path).items() if name.startswith(starts)}
        monkeypatch.setattr(worker, "cpu_checks", lambda _: chosen)
        _, *messages = worker.run_checks(tmp_path)
        assert len(messages) >= len(starts)
        return {message["check"]: message["problem"] for message in messages if message["problem"] is not None}

    return run


def test_native_results_are_near_universal_ones(isa, problems):
    assert problems("native/") == {}


def test_a_wrong_hash_fails_its_check_alone(problems, monkeypatch, tmp_path):
    record = json.loads(checks.RECORD.read_text())
    right, record["llama"]["state"] = record["llama"]["state"], "0123"
    monkeypatch.setattr(checks, "RECORD", tmp_path / "record.json")
    checks.RECORD.write_text(json.dumps(record))
    assert problems("universal/llama", "universal/Q4") == {"universal/llama": f"state {right}, not 0123"}


def test_a_kernel_that_rounds_otherwise_fails(problems, monkeypatch):
    """The portable set's own multiply-add rounds twice."""
    monkeypatch.setattr(kernel_cases, "open_device", lambda threads, _: Device("portable", threads, universal=False))
    assert list(problems("universal/inputs", "universal/F32", "universal/item")) == [
        "universal/F32",
        "universal/item-attention",
    ]


@pytest.mark.parametrize("wrong", [0, np.nan])
def test_a_native_kernel_that_is_wrong_in_one_shape_of_tile_fails(wrong, problems, monkeypatch):
    def multiply(device, kind, matrix, x, right=kernel_cases.multiply):
        out = right(device, kind, matrix, x)
        if kind == "Q8" and len(x) == 3 and not device.is_universal:
            out[-1, -4:] = wrong
        return out

    monkeypatch.setattr(kernel_cases, "multiply", multiply)
    assert list(problems("native/Q8")) == ["native/Q8"]


def test_other_inputs_are_told_from_other_kernels(problems, monkeypatch):
    monkeypatch.setattr(np.random, "PCG64", np.random.PCG64DXSM)
    [advice, _] = advise([Finding("avx2", failed=problems("universal/inputs"))], "avx2", ["avx2"])
    assert advice.startswith("NumPy made other test inputs")


def test_an_error_of_any_kind_fails_only_its_check(problems, monkeypatch):
    monkeypatch.setitem(checks.KERNEL_CASES, "F16", lambda: [][0])
    assert problems("universal/F") == {"universal/F16": "IndexError: list index out of range"}


SIGNS = {  # of each way of asking, in the engine's options and the results of one call
    "batch": lambda options, results: len(results) > 1,
    "chunks": lambda options, results: options.prefill_chunk,
    "threads": lambda options, results: options.threads > 1,
    "drafts": lambda options, results: results[0].stats.accepted_tokens,
    "cache": lambda options, results: results[0].stats.cached_tokens,
}


@pytest.mark.parametrize("way", SIGNS)
def test_one_bit_that_depends_on_how_it_was_asked_breaks_the_promise(way, problems, monkeypatch):
    class Faulty(LLM):
        def generate(self, *arguments):
            first, *others = results = super().generate(*arguments)
            if SIGNS[way](self._service.plan.options, results):
                first = replace(first, logprobs=[*first.logprobs[:-1], np.nextafter(first.logprobs[-1], 0)])
            return [first, *others]

    monkeypatch.setattr(promise, "LLM", Faulty)
    monkeypatch.setattr(checks, "_TRIALS", [("llama", 40, "q8,f16,f32")])
    assert problems(f"promise/{way}") == {f"promise/{way}": "llama gave other logprobs"}


def test_the_promise_is_not_kept_by_never_drafting_or_caching(problems, monkeypatch):
    def plain(model, **options):
        return LLM(model, **options | {"speculate": "off", "draft_tokens": None, "cache_dir": None})

    monkeypatch.setattr(promise, "LLM", plain)
    monkeypatch.setattr(checks, "_TRIALS", [("llama", 40, "q8,f16,f32")])
    assert list(problems("promise/drafts", "promise/cache")) == ["promise/drafts", "promise/cache"]


def test_the_safetensors_package_reads_our_checkpoint(tmp_path):
    tensors = load_file(write_random_model(tmp_path, "llama", StableGenerator()) / "model.safetensors")
    rng, weights = StableGenerator(), load_circuit(tmp_path).forward.weights
    for weight in weights:
        np.testing.assert_array_equal(tensors[weight.name], draw_weight(rng, weight), strict=True)


def faulty(name, *failed, **more):
    return Finding(name, failed=dict.fromkeys(failed, "differs"), **more)


@pytest.mark.parametrize(
    ("findings", "parts"),
    [
        ([Finding("a"), Finding("b"), Finding("c")], []),
        ([faulty("a", "native/Q8"), Finding("b", crash="crashed"), Finding("c")], ["OUTRIDER_ISA=c:", "report"]),
        (
            [Finding("a"), faulty("b", "universal/Q8"), Finding("c")],
            ["OUTRIDER_ISA to b. The set in use, a,", "report"],
        ),
        ([faulty("a", "universal/Q8")], ["without --only", "report"]),
        ([faulty(name, "universal/llama") for name in "abc"], ["Share no cache_dir", "report"]),
        ([faulty(name, "universal/llama", "promise/batch") for name in "abc"], ["do not trust any", "report"]),
        ([Finding(name, crash="crashed") for name in "abc"], ["do not trust any", "report"]),
        ([Finding("a"), faulty("cuda:1", "promise/batch", is_gpu=True)], ["--device cuda:1", "report"]),
        ([Finding("a"), Finding("cuda", is_gpu=True, unavailable="Install it.")], ["not checked. Install it."]),
    ],
)
def test_advice(findings, parts):
    for paragraph, part in zip(advise(findings, "a", "abc"), parts, strict=True):
        assert part in paragraph
