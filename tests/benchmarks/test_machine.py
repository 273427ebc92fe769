import pytest

from benchmarks.errors import BenchmarkError
from benchmarks.machine import busy_core


def test_the_busy_process_lasts_as_long_as_its_block():
    with busy_core() as spinner:
        assert spinner.poll() is None
    assert spinner.poll() is not None


def test_a_row_whose_core_fell_idle_does_not_count():
    with pytest.raises(BenchmarkError, match="has ended"), busy_core() as spinner:  # noqa: PT012
        spinner.kill()
        spinner.wait()
