"""The kernels for ggml's types, against the gguf package's dequantisers."""

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from gguf.quants import dequantize

from outrider.backends.formats import runs_as_stored
from outrider.backends.native._native import Device, Format, Matrix, matrix_bytes
from outrider.backends.native.grids import grid_of
from outrider.doctor.kernel_cases import DEPTH, OUTPUTS, depth_of, multiply, repacked, table_of
from outrider.doctor.random_data import F16_FIELDS, draw_blocks

pytestmark = pytest.mark.kernels


@pytest.fixture(params=[kind.name for kind in GGMLQuantizationType if runs_as_stored(kind.name)])
def kind(request):
    return request.param


def random_blocks(kind, fill=None):
    return draw_blocks(np.random.default_rng(0), kind, (OUTPUTS, DEPTH), fill)


def values_of(kind, blocks):
    return dequantize(blocks, GGMLQuantizationType[kind])


def embeddings(device, kind, blocks):
    return table_of(device, repacked(device, kind, blocks), depth_of(kind, blocks))


def random_rows(count, depth=DEPTH):
    return np.random.default_rng(1).standard_normal((count, depth), np.float32)


def has_headroom(isa, kind):
    """Where products are summed in 16 bits, types with wide levels give up most of a bit of their inputs."""
    return isa not in ("avx512", "neon", "i8mm") and kind.startswith(("IQ4", "IQ3_XXS", "IQ2"))


def rounding_error(isa, kind):
    return 0.011 if has_headroom(isa, kind) else 0.007


def test_the_types_that_run_as_stored_are_those_that_the_tests_can_draw():
    names = [*Format.__members__, *GGMLQuantizationType.__members__]
    assert set(filter(runs_as_stored, names)) == set(F16_FIELDS)


def test_a_matrix_takes_about_its_stored_size(kind):
    depth, size = GGML_QUANT_SIZES[GGMLQuantizationType[kind]]
    assert 1 <= matrix_bytes(Format[kind], 64, 1024) / (64 * 1024 // depth * size) < 1.03


def test_embeddings_are_the_stored_values(isa, kind):
    blocks = random_blocks(kind)
    np.testing.assert_array_equal(embeddings(Device(isa, 1), kind, blocks), values_of(kind, blocks))


def test_any_bytes_give_the_stored_values(isa, kind):
    """As in a damaged file. The kernels take what is below f32's normal range as zero."""
    blocks = np.random.default_rng(3).integers(0, 256, random_blocks(kind).shape, np.uint8)
    with np.errstate(all="ignore"):
        expected = values_of(kind, blocks)
    out, is_usable = embeddings(Device(isa, 1), kind, blocks), np.abs(expected) < 1e38
    if kind == "MXFP4":  # to ggml, the exponent that means NaN is only large
        is_usable &= np.repeat(blocks[:, ::17] != 255, 32, axis=1)
    assert is_usable.mean() > 0.9
    np.testing.assert_allclose(out[is_usable], expected[is_usable], rtol=0, atol=1e-37)


@pytest.mark.parametrize("kind", ["Q4_1", "MXFP4", "NVFP4", "IQ4_XS"])
@pytest.mark.parametrize("ggml_blocks", [1, 3, 19])
def test_a_row_may_end_anywhere_in_a_run_of_unpacked_blocks(isa, kind, ggml_blocks):
    depth = ggml_blocks * GGML_QUANT_SIZES[GGMLQuantizationType[kind]][0]
    device, blocks = Device(isa, 1), draw_blocks(np.random.default_rng(0), kind, (OUTPUTS, depth))
    weights, x = values_of(kind, blocks), random_rows(9, depth)
    np.testing.assert_array_equal(embeddings(device, kind, blocks), weights)
    out = multiply(device, kind, repacked(device, kind, blocks), x)
    assert np.linalg.norm(out - x @ weights.T) < rounding_error(isa, kind) * np.linalg.norm(out)
    np.testing.assert_array_equal(multiply(device, kind, repacked(device, kind, blocks), x[:1]), out[:1])


def test_a_matmul_uses_the_stored_values(isa, kind):
    """A lone input in its block is staged with no rounding."""
    device, blocks = Device(isa, 1), random_blocks(kind)
    out = multiply(device, kind, repacked(device, kind, blocks), np.eye(DEPTH, dtype=np.float32))
    expected = values_of(kind, blocks).T
    np.testing.assert_allclose(out, expected, rtol=2e-6, atol=1e-6 * np.abs(expected).max())


def test_a_matmul_errs_only_by_the_rounding_of_its_inputs(isa, kind):
    device, blocks, x = Device(isa, 1), random_blocks(kind), random_rows(9)
    out, expected = multiply(device, kind, repacked(device, kind, blocks), x), x @ values_of(kind, blocks).T
    assert np.linalg.norm(out - expected) < rounding_error(isa, kind) * np.linalg.norm(expected)


@pytest.mark.parametrize("fill", [0x00, 0x7F, 0x80, 0xFF])
def test_extreme_levels_overflow_no_sum(isa, kind, fill):
    device, blocks = Device(isa, 1), random_blocks(kind, fill)
    periods = [[1], [-1], [1, -1], [1, 1, -1, -1], [1, 0, 0, 0], [1, 1, 1, 1, -1, -1, -1, -1]]
    x = np.array([np.resize(period, DEPTH) for period in periods], np.float32)
    out, weights = multiply(device, kind, repacked(device, kind, blocks), x), values_of(kind, blocks)
    if has_headroom(isa, kind):  # four inputs of one sign share 126 levels, so each is rounded from 31.5 to 32
        x[[0, 1, 3]] *= 32 / 31.5
    np.testing.assert_allclose(out, x @ weights.T, rtol=1e-5, atol=1e-5 * np.abs(weights).sum(axis=1).max())


def test_rows_and_threads_change_no_bit(isa, kind):
    one, three, blocks, x = Device(isa, 1), Device(isa, 3), random_blocks(kind), random_rows(70)
    matrix = repacked(one, kind, blocks)
    expected = multiply(three, kind, repacked(three, kind, blocks), x)
    for count in (*range(1, 18), 64, 65):
        np.testing.assert_array_equal(multiply(one, kind, matrix, x[-count:]), expected[-count:])


def test_columns_may_be_stored_out_of_order(isa, kind):
    device, blocks, x = Device(isa, 1), random_blocks(kind), random_rows(3)
    order = np.random.default_rng(2).permutation(DEPTH).astype(np.int32)
    np.testing.assert_array_equal(
        multiply(device, kind, repacked(device, kind, blocks, order), x),
        multiply(device, kind, repacked(device, kind, blocks), np.ascontiguousarray(x[:, order])),
    )


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_an_input_that_is_not_finite_spoils_its_row_alone(isa, kind, value):
    device, x = Device(isa, 1), random_rows(33)
    x[range(32), range(32)] = value
    out = multiply(device, kind, repacked(device, kind, random_blocks(kind)), x)
    assert not np.isfinite(out[:32]).any()
    assert np.isfinite(out[32]).all()


def test_mistaken_shapes_are_refused():
    device, blocks = Device("portable", 1), random_blocks("Q4_K")
    matrix = repacked(device, "Q4_K", blocks)
    with pytest.raises(ValueError, match="wrong width"):
        device.repack(matrix, blocks[:, :-1], 0)
    with pytest.raises(ValueError, match="column groups"):
        device.repack(matrix, blocks, 32)
    with pytest.raises(ValueError, match="takes quantised blocks"):
        device.pack(matrix, random_rows(OUTPUTS), 0)
    with pytest.raises(ValueError, match="whole"):
        Matrix(np.empty(matrix_bytes(Format.Q4_K, 32, 288), np.uint8), Format.Q4_K, 32, 288, None)
    for grid in (None, grid_of(Format.IQ2_XXS), grid_of(Format.IQ2_XS) | 0x10):
        with pytest.raises(ValueError, match="grid"):
            Matrix(np.empty(32 * 74, np.uint8), Format.IQ2_XS, 32, 256, None, None, grid)
    with pytest.raises(ValueError, match="name an input"):
        repacked(device, "Q4_K", blocks, np.arange(1, DEPTH + 1, dtype=np.int32))
