import math

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from outrider import OutriderError
from outrider.sizes import format_size, parse_size


@pytest.mark.parametrize(
    ("size_bytes", "forms"),
    [
        (8 << 30, ["8GiB", "8G", "8gb", " 8 Gi ", "8192M", "8589934592", 8 << 30, np.int64(8 << 30), 8.0 * 2**30]),
        (1536, ["1.5k", "1536B", "50%", "50.0 %"]),
        (1 << 39, [".5TiB"]),
        (3072, ["100%"]),
    ],
)
def test_all_units_are_binary(size_bytes, forms):
    assert [parse_size("memory", form, 3072) for form in forms] == [size_bytes] * len(forms)


@pytest.mark.parametrize(
    "value", ["", "G", "8X", "8ib", "-1G", "0", "0%", "101%", "1e9", "8G8", 0, -1, 0.5, True, math.nan, math.inf, [8]]
)
def test_what_is_no_size_is_refused(value):
    with pytest.raises(OutriderError, match="cache_memory must be a size such as"):
        parse_size("cache_memory", value, 1000)


@pytest.mark.parametrize(
    ("size_bytes", "text"),
    [
        (0, "0 B"),
        (1023, "1023 B"),
        (1024, "1.0 KiB"),
        (2**20 - 1, "1.0 MiB"),
        (3 << 29, "1.5 GiB"),
        (2**51, "2048.0 TiB"),
    ],
)
def test_format_size(size_bytes, text):
    assert format_size(size_bytes) == text


@given(st.integers(1, 2**48))
@example(2**30 - 1)
@example(2**30 + 1)
def test_a_size_rounded_up_is_enough_and_little_more(size_bytes):
    assert size_bytes <= parse_size("memory", format_size(size_bytes, round_up=True), 0) <= size_bytes * 1.1
