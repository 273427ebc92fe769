import sys

import pytest

from benchmarks.commands import peak_resident_bytes
from benchmarks.errors import BenchmarkError
from tests.support.systems import not_on_windows

pytestmark = not_on_windows("has no wait4, from which the benchmarks take a peak")


def test_a_peak_counts_freed_memory_and_none_of_the_parents():
    ballast = b"x" * (200 << 20)
    peak = peak_resident_bytes([sys.executable, "-S", "-c", "print(len(b'x' * (64 << 20)), end='')"])
    assert 64 << 20 < peak < len(ballast) // 2


def test_a_process_that_fails_has_no_peak():
    with pytest.raises(BenchmarkError, match="status 1:\nno model"):
        peak_resident_bytes([sys.executable, "-c", "exit('no model')"])
