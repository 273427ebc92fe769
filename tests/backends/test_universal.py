"""Universal arithmetic gives the same bits on every kernel set and machine, and they are good ones."""

import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import logsumexp

from outrider import LLM, SamplingParams, host
from outrider.backends import Chunk
from outrider.backends.native import weight_cache
from outrider.backends.native._native import (
    SAMPLER_BYTES_PER_TOKEN,
    Device,
    Format,
    Matrix,
    Program,
    matrix_bytes,
    staged_row_bytes,
    usable_isas,
)
from outrider.backends.native.loading import _input_scales
from outrider.circuit import Weight
from outrider.doctor.kernel_cases import RULES, multiply, new_sampler, repacked
from outrider.doctor.model_cases import OPTIONS
from outrider.doctor.random_data import F16_FIELDS
from outrider.doctor.random_gguf import write_hybrid
from outrider.errors import BlobError, OptionError
from outrider.options import EngineOptions
from tests.backends.test_ggml_formats import random_blocks, random_rows, rounding_error, values_of
from tests.releases.models import token_ids
from tests.support.blocks import BLOCKS, write_blocks
from tests.support.random_model import KERNEL_FAMILIES, write_random_model
from tests.support.universal_cases import CASES, RECORD

pytestmark = pytest.mark.kernels

STORED = json.loads(RECORD.read_text())
PROMPT = token_ids(70)
F32 = {"weights": "f32", "kv_cache_dtype": "f32"}


def open_model(path, **options):
    return LLM(path, **OPTIONS | {"max_context": 128} | options)


def logits_of(path, **options):
    with open_model(path, **options) as llm:
        return llm.logits(PROMPT)


def prefix_of(path, **options):
    with open_model(path, **options) as llm:
        return llm.export_prefix(PROMPT)


def per_position(device, positions, width, add):
    """The output of the instruction that `add` gives a program, with a row for each position."""
    program, out = Program(device, len(positions)), np.empty((len(positions), width), np.float32)
    add(program, out)
    program.run([Chunk([0], position, 0, (), 0, 0) for position in positions], len(positions))
    return out


@pytest.mark.parametrize("case", CASES)
def test_every_kernel_set_gives_the_stored_bits(case, isa, tmp_path):
    assert case in STORED, "Store this new case: python -m tests.support.universal_cases"
    assert CASES[case](tmp_path) == STORED[case]


@pytest.mark.parametrize("kind", F16_FIELDS)
def test_inputs_are_as_precise_as_with_avx2(isa, kind):
    device, blocks, x = Device(isa, 1, universal=True), random_blocks(kind), random_rows(9)
    out, expected = multiply(device, kind, repacked(device, kind, blocks), x), x @ values_of(kind, blocks).T
    assert np.linalg.norm(out - expected) < rounding_error("avx2", kind) * np.linalg.norm(expected)


@pytest.mark.parametrize("name", [*KERNEL_FAMILIES, "blocks"])
def test_logits_are_within_rounding_of_native_ones(name, random_models, monkeypatch, tmp_path):
    model = random_models.get(name) or write_blocks(monkeypatch, tmp_path, BLOCKS)
    np.testing.assert_allclose(logits_of(model, **F32), logits_of(model, **F32, arithmetic="native"), 0, 1e-4)


def test_a_multiply_add_rounds_once(isa):
    """Each c + a * b lies so near the middle of two floats that a double holds the middle itself."""
    terms = np.float32([[1 + 2**-23, 1 + 2**-23, 2**-24 - 2**-47], [1, 641 * 2**-32, 6700417 * 2**-24]])
    device, out = Device(isa, 1, universal=True), np.empty((1, 2), np.float32)
    for c, a, b in terms:
        matrix = Matrix(np.zeros(matrix_bytes(Format.F32, 2, 2), np.uint8), Format.F32, 2, 2, None)
        device.pack(matrix, np.float32([[c, b], [-c, -b]]), 0)
        program, staged = Program(device, 1), np.empty(staged_row_bytes(Format.F32, 2), np.uint8)
        program.matmul(np.float32([[1, a]]), [((matrix, staged), None, None, out)])
        program.run((), 1)
        assert out.tolist() == [[1 + 2**-23, -1 - 2**-23]]


def test_cosines_and_sines_are_the_nearest_floats(isa):
    positions, frequencies = [0, 1, 2, 355, 4097, 10**6, 2**29], np.geomspace(1, 1e-7, 200, dtype=np.float32)
    device = Device(isa, 1, universal=True)
    found = per_position(device, positions, 400, lambda to, out: to.rope_angles(frequencies.tolist(), 1, out))
    angles = np.outer(np.float32(positions), frequencies).astype(np.float64)
    np.testing.assert_array_equal(found, np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32))


def test_a_logarithm_is_the_nearest_float(isa):
    positions, device = [*range(300), 10**6, 2**23], Device(isa, 1, universal=True)
    found = per_position(device, positions, 1, lambda to, out: to.position_gain(1, 1, stepped=True, out=out))
    np.testing.assert_array_equal(found[:, 0], 1 + np.float32([math.log(1 + position) for position in positions]))


@pytest.mark.parametrize("rule", RULES, ids=["plain", "top_p", "filters"])
def test_the_sampler_picks_as_the_native_one_does(isa, rule):
    """Their noise differs in the last bit of a double, which decides about one pick in 10^15."""
    logits = 3 * random_rows(1, 3000)[0]
    scratch = np.zeros(len(logits) * SAMPLER_BYTES_PER_TOKEN, np.uint8)
    samplers = [new_sampler(Device(isa, 1, universal), len(logits), **rule) for universal in (True, False)]
    picks = [[sampler.pick(logits, position, scratch) for position in range(200)] for sampler in samplers]
    assert picks[0] == picks[1]
    assert samplers[0].log_sum_exp(logits) == pytest.approx(logsumexp(logits.astype(np.float64)), abs=1e-6)


def test_decay_rates_owe_nothing_to_numpys_exp_and_log(random_models, monkeypatch, tmp_path):
    models = [random_models["qwen35"], write_hybrid(tmp_path / "model.gguf")]
    expected = [logits_of(model) for model in models]
    for name in ("exp", "log"):
        monkeypatch.setattr(np, name, np.zeros_like)
    for model, logits in zip(models, expected, strict=True):
        np.testing.assert_array_equal(logits_of(model), logits)
        assert not np.array_equal(logits_of(model, arithmetic="native"), logits)


def test_input_scales_owe_nothing_to_numpys_sums(monkeypatch):
    weights = random_rows(77, 75)
    store, weight = SimpleNamespace(read=lambda name, rows: weights[rows].copy()), Weight("w", weights.shape)
    native = _input_scales(store, weight, 1, "native")
    monkeypatch.delattr(np, "sum")
    np.testing.assert_allclose(_input_scales(store, weight, 1, "universal"), native, 1e-6)


def test_state_passes_between_kernel_sets_but_not_to_native_arithmetic(random_models, monkeypatch, tmp_path):
    model, params = random_models["qwen35"], SamplingParams(seed=1, max_tokens=8, logprobs=1)
    with open_model(model, cache_dir=tmp_path) as llm:
        [expected], blob = llm.generate(PROMPT, params), llm.export_prefix(PROMPT)
    for isa in usable_isas():
        monkeypatch.setenv("OUTRIDER_ISA", isa)
        with open_model(model, cache_dir=tmp_path) as llm:
            [result] = llm.generate(PROMPT, params)
            assert result.stats.cached_tokens >= 64
            assert (result.token_ids, result.logprobs) == (expected.token_ids, expected.logprobs)
            llm.import_prefix(blob)
    with open_model(model, arithmetic="native") as llm, pytest.raises(BlobError):
        llm.import_prefix(blob)


def test_other_weights_or_formats_share_no_state(tmp_path):
    model, other = (write_random_model(tmp_path / str(seed), "llama", seed) for seed in range(2))
    blob = prefix_of(model)
    for path, options in ((other, {}), (model, {"weights": "bf16"})):
        with open_model(path, **options) as llm, pytest.raises(BlobError):
            llm.import_prefix(blob)


def test_only_universal_state_passes_between_windows_and_other_systems(random_models, monkeypatch):
    model = random_models["llama"]
    universal, native = (prefix_of(model, arithmetic=arithmetic) for arithmetic in ("universal", "native"))
    monkeypatch.setattr(host, "IS_POSIX", not host.IS_POSIX)
    with open_model(model, arithmetic="universal") as llm:
        llm.import_prefix(universal)
    with open_model(model, arithmetic="native") as llm, pytest.raises(BlobError):
        llm.import_prefix(native)


def test_the_weight_cache_keeps_the_arithmetics_apart_and_changes_no_fingerprint(random_models, monkeypatch, tmp_path):
    model = random_models["qwen35"]
    expected = {arithmetic: prefix_of(model, arithmetic=arithmetic) for arithmetic in ("native", "universal")}
    monkeypatch.setenv("OUTRIDER_WEIGHT_CACHE", str(tmp_path))
    monkeypatch.setattr(weight_cache, "LEAST_BYTES", 1)
    for arithmetic in 2 * list(expected):
        assert prefix_of(model, arithmetic=arithmetic, threads=2) == expected[arithmetic]
    assert len(list(tmp_path.glob("*.weights"))) == 2


def test_who_gets_which_arithmetic():
    assert EngineOptions().chosen_arithmetic == "native"
    assert EngineOptions().for_unlike_machines().chosen_arithmetic == "universal"
    for options in ({"arithmetic": "native"}, {"backend": "torch"}):
        assert EngineOptions(**options).for_unlike_machines().chosen_arithmetic == "native"
    with pytest.raises(OptionError, match="arithmetic must be native with the torch backend"):
        EngineOptions(arithmetic="universal", backend="torch")
