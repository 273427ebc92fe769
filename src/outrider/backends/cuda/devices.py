"""Opens the driver that a value of the `device` option names."""

from functools import cache

from outrider import host
from outrider.backends.cuda.driver import Driver
from outrider.errors import OptionError

EMULATED = "emulated"
NAMES, PATTERN = ("cuda", "cuda:N", EMULATED), rf"cuda(:[0-9]{{1,4}})?|{EMULATED}"


def open_driver(device: str) -> Driver:
    if device == EMULATED:
        if not host.IS_POSIX:
            raise OptionError("The emulated GPU, which is only for tests, does not run on Windows.")
        from outrider.backends.cuda.emulator.driver import EmulatedDriver

        return EmulatedDriver()
    return _open_card(int(device.partition(":")[2] or 0))


def memory_bytes(device: str) -> tuple[int, int]:
    """Those that are free, and all."""
    driver = open_driver(device)
    return driver.free_bytes(), driver.total_bytes()


@cache
def _open_card(ordinal: int) -> Driver:
    try:
        from outrider.backends.cuda import nvrtc
        from outrider.backends.cuda.nvidia import NvidiaDriver

        nvrtc.version()
    except (ImportError, OSError, RuntimeError) as error:
        raise OptionError(
            f"The cuda backend needs NVIDIA's bindings and compiler, which cannot be loaded ({error!s:.100}). "
            "Install the extra: pip install '.[cuda]'."
        ) from None
    return NvidiaDriver(ordinal)
