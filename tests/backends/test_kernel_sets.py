"""Which kernel set a processor gets, and that a newer set leaves no trace of having replaced an older."""

import re
from pathlib import Path

import numpy as np
import pytest

from outrider import LLM, SamplingParams
from outrider.backends.native import device, weight_cache
from outrider.backends.native._native import Device, Format, supported_isas, usable_isas
from outrider.errors import OptionError
from tests.backends.test_ggml_formats import OUTPUTS, multiply, random_rows
from tests.releases import REPLACED
from tests.releases.models import token_ids
from tests.support.matrices import draw_matrix
from tests.support.random_model import write_random_model

_AVX2, _AVX512 = {"avx2", "fma"}, {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
LINUX_FLAGS = {  # the fastest first
    "avx512": _AVX2 | _AVX512 | {"avx512_vnni"},
    "avx512bw": _AVX2 | _AVX512,
    "avxvnni": _AVX2 | {"avx_vnni"},
    "avx2": _AVX2,
    "i8mm": {"asimddp", "i8mm"},
    "neon": {"asimddp"},
    "portable": set(),
}
CPUINFO = Path("/proc/cpuinfo")

with_each_replacement = pytest.mark.parametrize(
    ("newer", "older"), [pair for pair in REPLACED.items() if set(pair) <= set(usable_isas())]
)


@pytest.mark.skipif(not CPUINFO.exists(), reason="Only Linux lists the processor's features.")
def test_the_supported_sets_are_those_whose_features_linux_lists():
    flags = set(re.search(r"^(?:flags|Features)\s*:(.*)", CPUINFO.read_text(), re.MULTILINE)[1].split())
    assert supported_isas() == [isa for isa, needed in LINUX_FLAGS.items() if needed <= flags]


@pytest.mark.parametrize(("newer", "older"), REPLACED.items())
def test_an_older_name_keeps_working_where_only_the_newer_set_was_built(newer, older, monkeypatch):
    def chosen(name, *built):
        monkeypatch.setattr(device, "usable_isas", lambda: [*built, "portable"])
        monkeypatch.setenv("OUTRIDER_ISA", name)
        return device.choose_isa()

    assert chosen("", newer, older) == newer
    assert chosen(older, newer, older) == older
    assert chosen(older, newer) == newer
    with pytest.raises(OptionError, match=newer):
        chosen(newer, older)


@pytest.mark.kernels
@pytest.mark.parametrize("kind", ["Q4", "Q6_K", "IQ4_NL"])
@pytest.mark.parametrize("rows", [4, 19])
def test_long_rows_have_the_bits_of_a_lone_row(isa, kind, rows):
    """They are longer than the span of inputs that a kernel takes at once, and end within a run of blocks."""
    one, inputs = Device(isa, 1), 8448 if kind == "Q6_K" else 8288
    matrix = draw_matrix(np.random.default_rng(0), kind, OUTPUTS, inputs, packer=one).native()
    x = random_rows(rows, inputs)
    alone = np.vstack([multiply(one, kind, matrix, row[None]) for row in x])
    np.testing.assert_array_equal(multiply(one, kind, matrix, x), alone)


@pytest.mark.kernels
@with_each_replacement
@pytest.mark.parametrize("kind", Format.__members__)
def test_a_replacement_packs_the_same_bytes_and_gives_the_same_products(newer, older, kind):
    """Releases have recorded only some formats. Here the last inputs are as large as bytes go."""
    x = np.vstack([random_rows(17, 512), np.ones((1, 512), np.float32), -np.ones((1, 512), np.float32)])

    def observe(isa):
        one = Device(isa, 1)
        matrix = draw_matrix(np.random.default_rng(0), kind, OUTPUTS, 512, packer=one)
        products = [multiply(one, kind, matrix.native(), x[-rows:]) for rows in (1, 2, 3, 6, 8, 19)]
        return matrix.data, np.vstack(products).view(np.uint32)

    for found, expected in zip(observe(newer), observe(older), strict=True):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.kernels
@with_each_replacement
def test_what_the_older_set_stored_hits_under_the_newer(newer, older, monkeypatch, tmp_path):
    model, prompt = write_random_model(tmp_path / "model", "qwen35"), token_ids(70)
    options = {"threads": 1, "memory": "1GiB", "max_context": 128, "cache_dir": tmp_path / "cache"}
    params = SamplingParams(seed=1, max_tokens=4, logprobs=1)
    monkeypatch.setenv("OUTRIDER_WEIGHT_CACHE", str(tmp_path / "weights"))
    monkeypatch.setattr(weight_cache, "LEAST_BYTES", 1)

    monkeypatch.setenv("OUTRIDER_ISA", older)
    with LLM(model, **options) as llm:
        [expected], blob = llm.generate(prompt, params), llm.export_prefix(prompt)
    monkeypatch.setenv("OUTRIDER_ISA", newer)
    with LLM(model, **options) as llm:
        [result] = llm.generate(prompt, params)
        llm.import_prefix(blob)
    assert result.stats.cached_tokens >= 64
    assert (result.token_ids, result.logprobs) == (expected.token_ids, expected.logprobs)
    assert len(list((tmp_path / "weights").glob("*.weights"))) == 1
