"""A build may lack kernel sets, or have them as spares. On any processor it runs the best that it has, and says so."""

import logging
import re

import pytest

from outrider.backends.native import builds, device
from outrider.backends.native._native import Device, spare_isas, supported_isas, usable_isas
from outrider.errors import OptionError

AVX2, AVX512 = ["avx2", "portable"], ["avx512", "avx512bw", "avx2", "portable"]


@pytest.fixture
def pretend(monkeypatch):
    """Puts a build on a processor."""

    def put(built, spares, processor, forced=""):
        for module in (builds, device):
            monkeypatch.setattr(module, "usable_isas", lambda: [isa for isa in processor if isa in built])
        monkeypatch.setattr(builds, "supported_isas", lambda: processor)
        monkeypatch.setattr(builds, "spare_isas", lambda: spares)
        monkeypatch.setenv("OUTRIDER_ISA", forced)

    monkeypatch.setattr(logging.getLogger(builds.__name__), "disabled", False)
    builds.warn_if_slow.cache_clear()
    yield put
    builds.warn_if_slow.cache_clear()


@pytest.mark.parametrize(
    ("built", "spares", "processor", "forced", "chosen", "warning"),
    [
        (AVX512, AVX512[1:], AVX512, "", "avx512", None),
        (AVX512, [], AVX2, "", "avx2", None),
        (AVX512, [], AVX512, "portable", "portable", None),
        (AVX512, AVX512[1:], AVX512, "avx2", "avx2", "avx2 kernels only as a spare"),
        (AVX512, AVX512[1:], AVX2, "", "avx2", "avx2 kernels only as a spare"),
        (AVX2, AVX2[1:], ["portable"], "", "portable", "portable kernels only as a spare"),
        (AVX2, AVX2[1:], AVX512, "", "avx2", "lacks avx512, .* so it runs avx2"),
    ],
)
def test_a_slower_set_warns_once(pretend, caplog, monkeypatch, built, spares, processor, forced, chosen, warning):
    pretend(built, spares, processor, forced)
    monkeypatch.setattr(device, "Device", lambda isa, threads, universal: isa)
    assert [device.open_device(1), device.open_device(1)] == [chosen, chosen]
    assert len(caplog.messages) == bool(warning)
    assert all(re.search(f"{warning}.*OUTRIDER_KERNELS=all", message) for message in caplog.messages)


@pytest.mark.parametrize(
    ("built", "processor", "forced", "error"),
    [
        (AVX2, AVX512, "avx512", "'avx512', but this build lacks that.*OUTRIDER_KERNELS=all"),
        (["avx2"], ["portable"], "", "none of the kernel sets that this processor runs: portable.*OUTRIDER_KERNELS"),
        (AVX512, AVX2, "avx512", "this processor runs only: avx2, portable"),
    ],
)
def test_a_missing_set_is_laid_to_the_build_or_the_processor(pretend, built, processor, forced, error):
    pretend(built, [], processor, forced)
    with pytest.raises(OptionError, match=error):
        device.choose_isa()


def test_this_build_has_every_set_that_the_processor_runs():
    """Or the other tests would pass over some in silence."""
    assert usable_isas() == supported_isas()
    assert usable_isas()[0] not in spare_isas()


def test_the_module_refuses_another_architectures_set():
    foreign = "avx2" if "neon" in supported_isas() else "neon"
    with pytest.raises(ValueError, match=f"cannot run the kernel set {foreign}"):
        Device(foreign, 1)
