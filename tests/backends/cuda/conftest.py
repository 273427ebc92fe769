import os

import pytest

from tests.support.systems import IS_WINDOWS

_NEED_NO_DEVICE = ("test_compile.py", "test_nvrtc.py")
_NEED_A_STAND_IN = ("test_emulator.py", "test_nvidia.py")


def pytest_runtest_setup(item):
    has_card = os.environ.get("OUTRIDER_TEST_DEVICE", "").startswith("cuda") and item.path.name not in _NEED_A_STAND_IN
    if IS_WINDOWS and not has_card and item.path.name not in _NEED_NO_DEVICE:
        pytest.skip("Windows cannot load the emulated GPU or the stand-in for the driver, which are POSIX libraries")
